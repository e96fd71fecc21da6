"""Elastic gangs. A role's target is simply how many live members it has, so it is stored with them."""

from fluxsched.api.schema.messages import Scale, Scaled
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.formats.errors import FluxschedError, counted, quoted
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.manager.job import GangKey, StoredJob
from fluxsched.manager.job_index import Template
from fluxsched.manager.manager import Manager, template_key


def _live(manager: Manager, gang: GangKey) -> list[StoredJob]:
    return [job for job in manager.index.by_gang.get(gang, {}).values() if not job.ending]


def scale(manager: Manager, user: int, wish: Scale, now: float, room: int) -> Scaled:
    """Add copies of a member, at most `room`; or end members, the waiting first and then the newest."""
    everyone = _live(manager, (user, wish.gang))
    if not everyone:
        raise ApiError(Code.NOT_FOUND, f"user {user} has no gang {quoted(wish.gang)}: see `fluxsched gangs`")
    key = template_key(user, wish.gang)
    templates = manager.templates.get(key, {})
    roles = sorted({job.record.role for job in everyone} | templates.keys())
    role = wish.role or (roles[0] if len(roles) == 1 else "")
    if role not in roles:
        hint = f"its roles are {quoted(roles)}" if any(roles) else "it has no roles, so give none"
        if not role:
            raise ApiError(Code.INVALID_PARAMS, f"name a role of gang {quoted(wish.gang)}: {hint}")
        raise ApiError(
            Code.NOT_FOUND, f"gang {quoted(wish.gang)} has no member of role {quoted(role)} to copy; {hint}"
        )
    members = [job for job in everyone if job.record.role == role]
    template = templates.get(role)
    if template is None:
        model = min(members, key=lambda job: job.record.resuming)  # one with its whole time limit
        template = Template(model.jobspec, model.record.priority)
    _check_bounds(template, role, wish.count, len(members), len(everyone) - len(members))
    if wish.count - len(members) > room:
        raise ApiError(Code.REFUSED, f"there is room for only {counted(room, 'more active job')}")
    added = []
    if wish.count > len(members):
        drafts = [manager.draft(template.jobspec)] * (wish.count - len(members))
        added = manager.submit(drafts, user, template.priority, now)
    template.tied |= wish.tie
    manager.index.changes.parts["templates", key] = manager.templates[key] = templates | {role: template}
    members.sort(key=lambda job: (job.record.R is None, job.record.t_start or 0, job.record.id))
    for job in (removed := members[wish.count :]):
        dismiss(manager, job, "scale", f"its role was scaled down to {wish.count}", now)
    return Scaled(
        *(sorted(job.record.id for job in jobs) for jobs in (members[: wish.count] + added, added, removed))
    )


def dismiss(manager: Manager, job: StoredJob, cause: str, note: str, now: float) -> None:
    """End a job on request. There is no grace where there has never been a holder to tell."""
    if job.has_holder:
        manager.end(job, cause, note, now)
    else:
        manager.finish(job, "cancelled", now, cause, note)


def _check_bounds(template: Template, role: str, count: int, present: int, others: int) -> None:
    terms = parse_jobspec(template.jobspec).gang
    assert terms is not None
    limits = next((each for each in terms.roles if each.name == role), None)
    least = max(limits.min if limits else 0, terms.min - others if count < present else 0)
    most = limits.max if limits else None
    if count < least or (most is not None and count > most):
        allowed = f"at least {least}" if most is None else f"{least} to {most}"
        what = f"role {quoted(role)}" if role else "the gang"
        raise ApiError(Code.INVALID_PARAMS, f"{what} takes {allowed} members, not {count}")


def replace_lost(manager: Manager, now: float) -> list[tuple[int, int]]:
    """A lost member of a scaled role is replaced, in its place in the queue, while the gang lives.

    Returns the id of each replacement that is tied, with that of the member whose holder it is to share.
    """
    lost, manager.lost = manager.lost, []
    alive = {gang: _live(manager, gang) for gang in dict.fromkeys(job.gang for job in lost)}
    anchors = {gang: next((job for job in jobs if job.record.tied), None) for gang, jobs in alive.items()}
    ties = []
    for job in lost:
        template = manager.templates.get(template_key(*job.gang), {}).get(job.record.role)
        if not (template and alive[job.gang]):
            continue
        tied, anchor = template.tied and job.record.tied, anchors[job.gang]
        if tied and not anchor:  # the client that wanted it has gone
            continue
        try:
            draft = manager.draft(template.jobspec)
        except FluxschedError:  # the longest time limit has been lowered since
            continue
        (new,) = manager.submit([draft], job.record.user, template.priority, min(now, job.record.t_submit))
        if tied and anchor:
            new.has_holder = new.record.tied = True
            ties.append((new.record.id, anchor.record.id))
    return ties
