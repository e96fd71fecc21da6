"""Elastic gangs. A role's target is simply how many live members it has, so it is stored with them."""

from fluxsched.api.schema.messages import Scale, Scaled
from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.formats.errors import FluxschedError, counted, quoted
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.manager.draft import check_copies
from fluxsched.manager.intake import Submission, submit_jobs
from fluxsched.manager.job import GangKey, StoredJob, Terms
from fluxsched.manager.job_index import Template
from fluxsched.manager.lifecycle import template_key
from fluxsched.manager.manager import Manager


def _live(manager: Manager, gang: GangKey) -> list[StoredJob]:
    return [job for job in manager.index.by_gang.get(gang, {}).values() if not job.ending]


def scale(manager: Manager, user: int, wish: Scale, now: float, room: int) -> Scaled:
    """Add copies of a member, at most `room`; or end members, the waiting first and then the newest."""
    everyone = _live(manager, (user, wish.gang))
    key = template_key(user, wish.gang)
    templates = manager.templates.get(key, {}) | _given_template(manager, wish)
    if not (everyone or templates):
        raise ApiError(Code.NOT_FOUND, f"user {user} has no gang {quoted(wish.gang)}: see `fluxsched gangs`")
    if any(job.record.batch for job in everyone):
        raise ApiError(Code.REFUSED, f"gang {quoted(wish.gang)} is batch work, which keeps its size")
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
        template = Template(model.jobspec, model.record.priority, end_together=model.terms.end_together)
    _check_bounds(template, role, wish.count, len(members), len(everyone) - len(members))
    if wish.count - len(members) > room:
        raise ApiError(Code.REFUSED, f"there is room for only {counted(room, 'more active job')}")
    added = []
    if wish.count > len(members):
        draft, more = manager.draft(template.jobspec), wish.count - len(members)
        check_copies([(draft, more)])
        added = submit_jobs(manager, [draft] * more, _like(template, user, now))
    template.tied |= wish.tie
    for job in added if template.tied and (user, wish.gang) in manager.attended else ():
        job.has_holder = job.record.tied = True
    template.t_emptied = None if wish.count else now
    manager.index.changes.parts["templates", key] = manager.templates[key] = templates | {role: template}
    members.sort(key=lambda job: (job.record.R is None, job.record.t_start or 0, job.record.id))
    for job in (removed := members[wish.count :]):
        manager.dismiss(job, "scale", f"its role was scaled down to {wish.count}", now)
    return Scaled(
        *(sorted(job.record.id for job in jobs) for jobs in (members[: wish.count] + added, added, removed))
    )


def _like(template: Template, user: int, t_submit: float) -> Submission:
    return Submission(user, template.priority, t_submit, terms=Terms(end_together=template.end_together))


def _given_template(manager: Manager, wish: Scale) -> dict[str, Template]:
    if not wish.jobspec:
        return {}
    draft = manager.draft(wish.jobspec)
    gang, role = draft.ask.gang, draft.ask.role
    if not gang or gang.name != wish.gang or wish.role not in ("", role):
        wanted = f"gang {quoted(wish.gang)}" + (f" and role {quoted(wish.role)}" if wish.role else "")
        raise ApiError(Code.INVALID_PARAMS, f"the jobspec's sched.gang must name the {wanted}")
    wish.role = role
    return {role: Template(draft.jobspec, wish.priority)}


def forget_emptied(manager: Manager, before: float) -> None:
    """The templates of gangs that were scaled to zero long ago, or whose client never came back."""
    for key, templates in list(manager.templates.items()):
        if all((each.t_emptied or 0) < before for each in templates.values()):
            user, _, name = key.partition("/")
            manager.forget_if_empty((int(user), name))


def _check_bounds(template: Template, role: str, count: int, present: int, others: int) -> None:
    if not (count or others):  # the whole gang may go
        return
    terms = parse_jobspec(template.jobspec).gang
    assert terms is not None
    limits = next((each for each in terms.roles if each.name == role), None)
    least = max(
        limits.min if limits else 0, terms.min - others if count < present or not (present or others) else 0
    )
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
        attended = job.gang in manager.attended
        if not (template and (alive[job.gang] or attended)) or job.terms.end_together:
            continue
        tied, anchor = template.tied and job.record.tied, anchors[job.gang]
        if tied and not (anchor or attended):  # the client that wanted it has gone
            continue
        try:
            draft = manager.draft(template.jobspec)
        except FluxschedError:  # the longest time limit has been lowered since
            continue
        (new,) = submit_jobs(
            manager, [draft], _like(template, job.record.user, min(now, job.record.t_submit))
        )
        if tied:
            new.has_holder = new.record.tied = True
            ties += [(new.record.id, anchor.record.id)] if anchor else []
    return ties
