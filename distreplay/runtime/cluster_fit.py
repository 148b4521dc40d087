"""What `distreplay check` says about whether a run fits its cluster."""

from distreplay.runtime.jobs.dashboard import Jobs
from distreplay.runtime.needs import Needs
from distreplay.runtime.ray.joining import join
from distreplay.runtime.ray.placement import compare, demands, nodes_of


def describe_fit(needs: Needs, dashboard: str | None = None) -> list[str]:
    """Say what each role reserves and whether that fits the cluster at `dashboard`, or else the config's, if any."""
    if dashboard:
        (jobs := Jobs(dashboard)).require_same_ray()
        address, nodes = dashboard, jobs.nodes()
    elif address := needs.setup.config.runtime.address or "":
        join(address)
        import ray

        nodes = nodes_of(ray.nodes())
        ray.shutdown()
    else:
        return []
    lack = compare(needs, nodes, address)
    counts = needs.processes
    roles = [f"{counts[role]} × {role}: {one}" for role, one in demands(needs, nodes).items() if counts[role]]
    return [
        *roles,
        f"{lack} It will wait." if lack else f"That fits the cluster at {address}.",
    ]
