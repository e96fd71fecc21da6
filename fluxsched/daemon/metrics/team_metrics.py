"""Each team's figures as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from fluxsched.core import Core, team_status, teams


def metrics(core: Core) -> Iterator[Metric]:
    """A parent's figures include its teams'. The jobs of no team have the empty name."""
    statuses = team_status.statuses(core)
    if not statuses:
        return
    for name, meaning in (
        ("quota", "What a team owns."),
        ("limit", "The most that a team may hold."),
        ("held", "What a team's jobs hold."),
        ("borrowed", "What a team holds beyond its quota."),
    ):
        family = GaugeMetricFamily(f"fluxsched_team_{name}", meaning, labels=["team", "resource"])
        for status in statuses:
            amounts = dict(status.team.limit) if name == "limit" else getattr(status, name)
            for resource, amount in teams.in_units(amounts).items():
                family.add_metric([status.team.name, resource], amount)
        yield family
    for name, meaning in (("running", "A team's jobs that hold resources."), ("waiting", "A team's queue.")):
        family = GaugeMetricFamily(f"fluxsched_team_{name}_jobs", meaning, labels=["team"])
        for status in statuses:
            family.add_metric([status.team.name], getattr(status, name))
        yield family
