"""Which of the user's files go to a cluster. Git is the independent answer for ignore files."""

import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.runtime.jobs import packaging
from distreplay.runtime.jobs.code_files import CodeFiles, data_files
from distreplay.runtime.jobs.submit import submit

STORED = Path(__file__).parents[1] / "checkpoint/stored"
CONFIG = "env: {id: 'arm:Arm'}\nagent: {name: sac}\n"


@pytest.fixture(autouse=True)
def no_settings_of_the_users(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home))


def write(folder, names="", **contents):
    for name, content in (dict.fromkeys(names.split(), "") | contents).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def project(folder, names="", ignored=""):
    return write(folder, f"arm.py {names}", **{"config.yaml": CONFIG, ".gitignore": ignored})


def git(folder, *words, **options):
    return subprocess.run(["git", *words], cwd=folder, capture_output=True, text=True, **options).stdout


def packed(folder):
    """The names in the archive that Ray makes of a working folder, less distreplay's own."""
    from ray._private.runtime_env.packaging import create_package

    archive = Path(os.environ["HOME"], "sent.zip")
    archive.unlink(missing_ok=True)
    create_package(str(folder), archive, include_gitignore=True)
    names = zipfile.ZipFile(archive).namelist()
    return {name for name in names if not name.endswith(("/", "_distreplay/config.yaml", "left_out.json"))}


def submitted(code, *overrides):
    class Dashboard:
        def start(self, job, folder, *_):
            self.names = packed(folder)

    dashboard = Dashboard()
    submit(dashboard, load_config(code / "config.yaml", overrides), "run", any_version=True)
    return dashboard.names - {"arm.py", "config.yaml"}


def joined(code, *overrides):
    with packaging.runtime_env(load_config(code / "config.yaml", overrides).resolved()) as sent:
        return packed(sent["working_dir"]) - {"arm.py", "config.yaml"}


@pytest.mark.parametrize("sent", [submitted, joined])
def test_an_ignored_file_goes_only_if_the_config_names_it(sent, tmp_path, capsys):
    names = "credentials.json key.pem notes.txt data/a.npy data/b.pem meshes/arm.stl sac/log.txt"
    code = project(tmp_path, names, "credentials.json\n*.pem\ndata/\n*.stl\narm.py\nsac")
    assert sent(code) == {"notes.txt"}
    assert "not sent: credentials.json, data, key.pem, meshes/arm.stl, sac." in capsys.readouterr().out
    assert sent(code, "env.kwargs.login={files: [./credentials.json]}") == {"notes.txt", "credentials.json"}
    assert sent(code, "env.kwargs={folder: data, here: .}") == {"notes.txt", "data/a.npy"}
    assert sent(code, "env.wrappers=[{name: 'arm:Tls', args: {key: data/b.pem}}]") == {"notes.txt", "data/b.pem"}
    assert sent(code, "run.include=[meshes, '*/a.*']") == {"notes.txt", "meshes/arm.stl", "data/a.npy"}
    with pytest.raises(InputError, match="include has 'mesh', which names nothing"):
        sent(code, "run.include=[mesh]")


def test_the_files_that_go_are_those_that_git_does_not_ignore(tmp_path):
    git(tmp_path, "init")
    folders = ["", "a/", "a/b/", "a/b/a/", "b/", "logs/", "a/logs/"]
    leaves = ["x.py", "key.pem", "b.txt", "#x", "!x", "a b", "é.pem", "[k]"]
    names = [f"top/code/{folder}{leaf}" for folder in folders for leaf in leaves]
    write(tmp_path, **dict.fromkeys(names, ""))
    globs = r"""
        * */ ** /** **/ *.pem /*.pem a a/ /a a/b a/* a/** a/**/ **/b **/b/** a/**/x.py logs/ b* ?.py [kx]*
        code top/code/a /code/*.py */x.py */*/ \#x #x \!x \[k] [!k]*.pem é.* x.py/ a/b/ / a** key.pem\
    """
    patterns = [*globs.split(), "a b", "key.pem  ", r"a\ b", ""]
    files = [".git/info/exclude", ".gitignore", "top/.gitignore", "top/code/.gitignore", "top/code/a/.gitignore"]
    rng = random.Random(0)
    counts = set()
    for _ in range(60):
        lines = {
            file: [rng.choice(["", "!"]) + rng.choice(patterns) for _ in range(rng.randrange(4))] for file in files
        }
        write(tmp_path, **{file: "\n".join(some) for file, some in lines.items()})
        ignored = git(tmp_path, "check-ignore", "--stdin", "-z", input="\0".join(names)).split("\0")
        found = {str(path.relative_to(tmp_path)) for path in CodeFiles(tmp_path / "top/code")}
        assert found == set(names) - set(ignored), lines
        counts.add(len(found))
    assert len(counts) > 10


@pytest.mark.parametrize("name", [".gitignore", ".rayignore"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252", "appended"])
def test_ignore_files_are_read_as_windows_saves_them(name, encoding, tmp_path):
    text = "clé.pem\r\nkey.json\r\n"
    appended = "clé.pem\r\n".encode() + "key.json\r\n".encode("utf-16-le")
    write(tmp_path, "clé.pem key.json a.py", **{name: appended if encoding == "appended" else text.encode(encoding)})
    assert [path.name for path in CodeFiles(tmp_path)] == ["a.py"]


def test_global_excludes_a_worktrees_and_rays_own_count_and_none_above_the_repository(tmp_path):
    main = write(tmp_path / "main", "a")
    git(main, "init")
    git(main, "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", "a")
    git(main, "worktree", "add", "../tree")
    git(main, "config", "core.excludesFile", str(tmp_path / "global"))
    git(main, "config", "core.ignoreCase", "true")
    write(tmp_path, **{"global": "one", "main/.git/info/exclude": "TWO", ".gitignore": "*"})
    write(tmp_path / "tree", **{".rayignore": "three\n!four", ".gitignore": "four\n!three"})
    code = write(tmp_path / "tree/code", "one Two three four five")
    assert [path.name for path in CodeFiles(code)] == ["five"]


def test_a_link_goes_only_if_what_it_leads_to_would(tmp_path):
    write(tmp_path, "outside/secret repo/shared/a.py repo/shared/b.pem repo/private/c repo/.env")
    git(tmp_path / "repo", "init")
    write(tmp_path / "repo", **{".gitignore": "/private\n/shared/*.pem"})
    code = project(tmp_path / "repo/code", "key.json real.txt", "key.json")
    links = {"to_key": "key.json", "to_real": "real.txt", "out": "../../outside", "file": "../../outside/secret"}
    links |= {"shared": "../shared", "c": "../private/c", "env": "../.env", "loop": ".", "up": "..", "broken": "none"}
    for name, target in links.items():
        (code / name).symlink_to(target)
    usual = {"real.txt", "to_real", "shared/a.py"}
    assert submitted(code) == usual
    assert submitted(code, "env.kwargs={a: out, b: to_key}") == usual | {"out/secret", "to_key"}


def test_hidden_files_environments_and_the_secrets_of_runs_stay(tmp_path):
    runs = "runs/a/.lock runs/a/token copy/config.yaml copy/token copy/key.pem copy/checkpoints/1/manifest.json"
    code = project(tmp_path, f"meshes/arm.stl .env env/pyvenv.cfg __pycache__/env.pyc {runs}")
    assert submitted(code) == {"meshes/arm.stl"}
    as_demos = submitted(code, f"demos.path={code}/copy")
    assert as_demos == {"meshes/arm.stl", "copy/checkpoints/1/manifest.json"}
    write(code, ".lock token")  # as with run.dir=.
    assert joined(code) == {"meshes/arm.stl"}


def test_a_dataset_goes_whole_and_a_private_key_only_where_the_driver_is_away(tmp_path):
    code = project(tmp_path, "demos/metadata.json demos/main.hdf5 demos/login.json tls.pem", "*.hdf5\nlogin.json")
    overrides = f"demos.path={code}/demos", "ingest.port=0", f"ingest.certificate={code}/tls.pem"
    assert submitted(code, *overrides) == {"demos/metadata.json", "demos/main.hdf5", "tls.pem"}
    assert joined(code, *overrides) == {"demos/metadata.json"}


@pytest.mark.parametrize("kind", ["datasets", "buffers", "runs"])
def test_what_is_sent_of_a_dataset_has_all_its_steps(kind, tmp_path):
    for source in sorted(STORED.glob(f"*/{kind}/*"))[::4]:
        place = source.relative_to(STORED)
        packaging.Package(tmp_path).add(data_files(source), source, place)
        rewards = [[list(episode.reward) for episode in read_dataset(path)] for path in (source, tmp_path / place)]
        assert rewards[0] and rewards[0] == rewards[1]


@pytest.mark.parametrize("sent", [submitted, joined])
def test_too_much_is_refused_unless_it_is_ignored(sent, tmp_path):
    os.truncate(project(tmp_path, "video.mp4") / "video.mp4", packaging.MAX_BYTES + 1)
    with pytest.raises(InputError, match="too large"):
        sent(tmp_path)
    assert sent(write(tmp_path, **{".rayignore": "*.mp4"})) == set()


def test_a_password_in_the_runs_uri_does_not_reach_the_list_of_jobs(tmp_path):
    with pytest.raises(InputError, match="holds a password"):
        submitted(project(tmp_path), "run.dir=s3://key:sec/ret@bucket/run")


def test_the_import_of_an_ignored_module_says_why_it_fails(tmp_path):
    code = project(tmp_path, "parts/__init__.py parts/keys.py local.py", "keys.py\nlocal.py")
    write(code, **{"arm.py": "try:\n    import local\nexcept ImportError:\n    pass\nfrom parts import keys\n"})
    script = "from distreplay.core.imports import *; look_in(None); import_path('arm:Arm', 'env.id')"
    with packaging.runtime_env(load_config(code / "config.yaml")) as sent:
        result = subprocess.run([sys.executable, "-c", script], cwd=sent["working_dir"], capture_output=True, text=True)
    expected = f"parts/keys.py was not sent to the cluster, as {code}/.gitignore ignores it. To send it, name it in run"
    assert expected in result.stderr.splitlines()[-1]
