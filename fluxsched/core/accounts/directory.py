"""The teams as they are configured: who belongs to which, and what each owns."""

from collections import Counter
from collections.abc import Iterator

from fluxsched.core.model.teams import AccountSettings, Limits, Team
from fluxsched.formats.errors import quoted
from fluxsched.formats.request import Ask

NO_TEAM = ""  # also the root of the tree
NOBODY = 2**32 - 1  # the user of work that another scheduler placed: it counts against no quota or cap


class Directory:
    """The settings' teams must form a tree."""

    def __init__(self, settings: AccountSettings) -> None:
        self.settings = settings
        self.teams = {team.name: team for team in settings.teams}
        self.children: dict[str, list[str]] = {}
        self._teams_of: dict[int, list[str]] = {}
        for team in settings.teams:
            self.children.setdefault(team.parent, []).append(team.name)
            for user in team.users:
                self._teams_of.setdefault(user, []).append(team.name)
        self.quotas: dict[str, dict[str, int]] = {}  # a parent that names none has the sum of its teams'
        self.divided: dict[str, Counter[str]] = {}  # the quotas of the teams right below each, added up
        for team in reversed(list(self.walk())):
            quota = self.quotas[team.name] = dict(self.divided.get(team.name, {})) | dict(team.quota)
            self.divided.setdefault(team.parent, Counter()).update(quota)
        self.depth = max((len(list(self.lineage(name))) for name in self.teams), default=0)
        self._caps = dict(settings.user_caps)
        limits = [settings.caps, *self._caps.values(), *(team.quota + team.limit for team in settings.teams)]
        self.resources = sorted({resource for each in limits for resource, _ in each})

    def walk(self, parent: str = NO_TEAM) -> Iterator[Team]:
        """Each team, followed by those below it."""
        for name in self.children.get(parent, ()):
            yield self.teams[name]
            yield from self.walk(name)

    def lineage(self, name: str) -> Iterator[str]:
        """The team and those above it."""
        while name in self.teams:
            yield name
            name = self.teams[name].parent

    def caps_of(self, user: int) -> Limits:
        return self._caps.get(user, self.settings.caps)

    def _may_use(self, user: int, team: str) -> bool:
        """A parent's users may use the teams below it."""
        owners = self.settings.owners
        if owners is None or user in owners:
            return True
        own = self._teams_of.get(user, ())
        return any(name in own for name in self.lineage(team))

    def _named(self, ask: Ask | None) -> str:
        if ask is None or not self.teams:
            return NO_TEAM
        return ask.team or (ask.bank if ask.bank in self.teams else NO_TEAM)

    def refusal(self, ask: Ask, user: int) -> str:
        """Why the job cannot be in the team that it names, or nothing."""
        if not (team := self._named(ask)):
            return ""
        if team in self.teams and self._may_use(user, team):
            return ""
        own = ", ".join(self._teams_of.get(user, ())[:5])
        fault = "its user is not in the team" if team in self.teams else "there is no team"
        return f"{fault} {quoted(team)}; the user is in {own or 'no team'}"

    def team_of(self, ask: Ask | None, user: int) -> str:
        """The team that the job names, if its user may use it, or else the user's first."""
        team = self._named(ask)
        if team in self.teams and self._may_use(user, team):
            return team
        own = self._teams_of.get(user)
        return own[0] if own else NO_TEAM
