"""What `check` says about a cluster."""

from __future__ import annotations

from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.ray.joining import join
from distreplay.runtime.ray.placement import compare, demands, nodes_of


def survey(needs: Needs, dashboard: str | None = None) -> list[str]:
    """Lines on each role and on the fit, for the cluster at `dashboard` or else the config's; none with neither."""
    if dashboard:
        from distreplay.runtime.jobs.submit import Jobs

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
    roles = [
        f"{needs.counts[role]} × {role}: {one}" for role, one in demands(needs, nodes).items() if needs.counts[role]
    ]
    return [
        *roles,
        f"{lack} It will wait." if lack else f"That fits the {len(nodes)} nodes of the cluster at {address}.",
    ]
