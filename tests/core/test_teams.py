"""Quotas, borrowing, caps and fair share in the core."""

from collections import Counter

import pytest
from msgspec.structs import replace

from fluxsched.core import NOBODY, POLICIES, Evict, Refused, team_status
from fluxsched.core import events as e
from tests.core.teams_world import (
    NOBODYS,
    ROBOTS,
    SPEECH,
    VISION,
    accounts,
    gpu_nodes,
    gpus,
    limits,
    loose,
    team,
    told_to_go,
    two_teams,
)  # fmt: skip
from tests.core.world import START, World, machine, nodes

every_policy = pytest.mark.parametrize("policy", POLICIES)


def configure(world, teams):
    world.settings = replace(world.settings, accounts=teams)
    world.tell(e.Configure(world.settings))


def gang(world, members, shape, user, **system):
    system["sched"] = system.get("sched", {}) | {"gang": {"name": "g", "min": members}}
    jobs = [world.offer(shape, user=user, **system) for _ in range(members)]
    world.tell(*(job.submit for job in jobs))
    return jobs


def running_by_user(world):
    return Counter(job.submit.user for job in world.having("running"))


# Lending and taking back


@every_policy
def test_an_owner_takes_back_only_what_it_needs_whatever_the_priorities(policy):
    world = two_teams(policy=policy)
    borrowers = [world.run(gpus(2), priority=100, user=VISION, **loose()) for _ in range(4)]
    owner = world.submit(gpus(2), priority=1, user=SPEECH)
    (victim,) = told_to_go(world)
    assert victim in borrowers
    assert victim.orders[0].note == f"preempted for job {owner.id}, as speech takes back its quota"
    world.free(victim)
    assert owner.state == "running" and not told_to_go(world)


def test_one_large_victim_is_taken_before_two_small_ones():
    world = two_teams()
    world.run(gpus(4), user=VISION)
    large, *_ = (world.run(gpus(size), user=VISION, **loose()) for size in (2, 1, 1))
    world.submit(gpus(2), user=SPEECH)
    assert told_to_go(world) == [large]


def test_work_within_its_quota_is_safe_from_any_priority():
    world = two_teams()
    world.run(gpus(4), priority=1, user=VISION, **loose())
    world.run(gpus(2), user=SPEECH)
    world.submit(gpus(4), priority=2**32 - 1, user=SPEECH, **loose())
    world.submit(gpus(4), priority=2**32 - 1, user=NOBODYS, **loose())
    assert not told_to_go(world)


def test_a_borrower_does_not_preempt_another_teams_borrower():
    teams = accounts(team("vision", VISION, gpus=0), team("speech", SPEECH, gpus=0), team("away", gpus=4))
    world = World(gpu_nodes(1), accounts=teams)
    world.run(gpus(4), priority=1, user=VISION, **loose())
    world.submit(gpus(4), priority=99, user=SPEECH, **loose())
    assert not told_to_go(world)


def test_each_borrower_is_left_its_own_quota():
    teams = [team("vision", VISION, gpus=2), team("speech", SPEECH, gpus=2), team("robots", ROBOTS, gpus=4)]
    world = World(gpu_nodes(2), accounts=accounts(*teams))
    for user in (VISION,) * 4 + (SPEECH,) * 4:
        world.run(gpus(1), user=user, **loose())
        world.advance(10)
    owner = world.submit("slot=4/[core;gpu]", user=ROBOTS)
    world.free(*told_to_go(world))
    assert owner.state == "running" and running_by_user(world) == {VISION: 2, SPEECH: 2, ROBOTS: 1}


def test_a_large_job_takes_a_little_back_from_each_of_many_teams():
    count = 40
    teams = [team(f"t{user}", user, cores=39) for user in range(1, count + 1)]
    world = World(machine(("0-39", "0-39")), accounts=accounts(*teams, team("large", 0, cores=count)))
    for user in range(1, count + 1):
        for _ in range(40):
            world.core.apply(world.offer("slot/core", user=user, **loose()).submit, world.now)
        while world.core.decide(world.now):  # World's own checks are too slow for so many jobs
            pass
        world.now += 1
    world.core.apply(world.offer(f"slot={count}/core", user=0).submit, world.now)
    victims = [world.jobs[each.id] for each in world.core.decide(world.now) if isinstance(each, Evict)]
    assert sorted(job.submit.user for job in victims) == list(range(1, count + 1))


def test_a_job_that_is_only_partly_borrowed_stays_unless_the_site_says_otherwise():
    for partly in (False, True):
        world = two_teams(reclaim_partly_borrowed=partly)
        straddler = world.run("slot=8/[core;gpu]", user=VISION, **loose())
        owner = world.submit(gpus(4), user=SPEECH)
        assert told_to_go(world) == [straddler] * partly
        assert partly or "would push vision below its own quota" in world.why(owner).reason


def test_each_victim_gives_way_in_its_own_manner():
    teams = accounts(team("vision", VISION, cores=0), team("speech", SPEECH, cores=12))
    world = World(machine(("0-2", "0-3")), accounts=teams)
    victims = [world.run(nodes(1), user=VISION, **loose(mode)) for mode in ("cancel", "pause", "hibernate")]
    owner = world.submit(nodes(3), user=SPEECH)
    assert [job.told for job in victims] == [["Evict"], ["Stop"], ["Hibernate"]]
    world.free(victims[0], victims[2])
    assert owner.state == "running"
    world.free(owner)
    assert victims[1].told == ["Stop", "Continue"]


def test_an_owner_waits_for_preemptible_after_and_its_estimate_says_so():
    world = two_teams()
    world.run(gpus(4), 9000, user=VISION)
    borrower = world.run(gpus(4), 9000, user=VISION, **loose(after=600))
    owner = world.submit(gpus(4), user=SPEECH)
    answer = world.why(owner)
    assert answer.t_estimate == START + 600 and "is not preemptible yet" in answer.reason
    world.advance(599)
    assert not told_to_go(world)
    world.advance(1)
    assert told_to_go(world) == [borrower]


@every_policy
def test_what_comes_free_goes_to_an_owner_before_any_borrower(policy):
    world = two_teams(policy=policy)
    world.run(gpus(4), 9000, user=VISION)
    ending = world.run(gpus(4), user=VISION, **loose(after=3000))
    borrower = world.submit(gpus(4), priority=99, user=VISION, **loose(after=3000))
    owner = world.submit(gpus(4), priority=1, user=SPEECH)
    world.free(ending)
    assert (owner.state, borrower.state) == ("running", "waiting")


def test_an_owner_takes_back_from_behind_a_job_that_cannot():
    world = World(gpu_nodes(3), accounts=two_teams().settings.accounts)
    world.run(gpus(4), 9000, user=VISION)
    for _ in range(2):
        world.run(gpus(4), 9000, priority=20, user=VISION, **loose())
    world.submit(gpus(4), priority=20, user=NOBODYS)
    world.submit(gpus(4), 60, priority=1, user=SPEECH)
    assert len(told_to_go(world)) == 1


def test_priority_still_decides_within_a_team():
    world = two_teams()
    low = world.run(gpus(4), 9000, priority=1, user=VISION, **loose())
    world.run(gpus(4), 9000, user=SPEECH)
    world.submit(gpus(4), priority=50, user=SPEECH, **loose())
    world.submit(gpus(4), priority=20, user=VISION, **loose())
    assert told_to_go(world) == [low]


def test_another_schedulers_work_gives_way_to_priority_and_not_to_a_quota():
    world = two_teams()
    foreign = world.run("slot=8/[core;gpu]", user=NOBODY, **loose())
    world.submit(gpus(1), user=VISION)
    assert not told_to_go(world) and len(team_status.statuses(world.core)) == 2
    world.submit(gpus(1), priority=17, user=VISION)
    assert "which has priority 17" in foreign.orders[0].note


# Waiting for a quota


@every_policy
def test_a_job_that_waits_for_a_quota_blocks_nobody_and_starts_when_there_is_room(policy):
    world = two_teams(policy=policy)
    first = world.run(gpus(4), user=VISION)
    over = world.submit(gpus(4), user=VISION)
    world.annotate()
    assert over.estimate == START + 3600 and "vision's quota of 4 GPUs" in over.reason
    answer = world.why(over)
    assert answer.reason == (
        "it waits for quota: vision holds 4 of its 4 GPUs, and it needs 4; "
        "this job could start now if it were preemptible"
    )
    assert (answer.t_estimate, answer.running) == (START + 3600, [first.id])
    world.run(gpus(4), 90_000, user=SPEECH)
    assert "could start now" not in world.why(over).reason
    world.free(first)
    assert over.state == "running"


@every_policy
def test_estimates_put_a_teams_jobs_in_a_row(policy):
    world = two_teams(policy=policy)
    jobs = [world.submit(gpus(4), 1000, user=VISION) for _ in range(4)]
    world.annotate()
    assert [job.estimate for job in jobs[1:]] == [START + 1000, START + 2000, START + 3000]


def test_a_teams_preemptible_jobs_do_not_keep_its_others_from_the_quota():
    world = two_teams()
    world.run(gpus(4), user=VISION, **loose())
    world.run(gpus(4), user=VISION)
    world.submit(gpus(4), user=SPEECH)
    assert [job.id for job in told_to_go(world)] == [1]


def test_a_job_that_is_preemptible_only_after_its_limit_does_not_borrow():
    world = two_teams()
    world.run(gpus(4), user=VISION)
    assert world.submit(gpus(1), 600, user=VISION, **loose(after=600)).state == "waiting"


def test_a_limit_bounds_borrowing():
    world = World(gpu_nodes(3), accounts=accounts(team("vision", VISION, gpus=4, limit={"gpus": 6})))
    jobs = [world.submit(gpus(2), user=VISION, **loose()) for _ in range(4)]
    assert [job.state for job in jobs] == ["running"] * 3 + ["waiting"]
    assert "vision holds 6 of the limit of 6 GPUs" in world.why(jobs[3]).reason
    too_large = world.submit("slot=7/[core;gpu]", user=VISION, **loose())
    assert too_large.note == "it needs 7 GPUs, and vision's limit is 6"


def test_jobs_without_a_quota_share_what_no_team_owns():
    teams = accounts(team("vision", VISION, gpus=6), team("speech", SPEECH, cores=8))
    world = World(gpu_nodes(2), accounts=teams)
    world.run(gpus(1), user=NOBODYS)
    world.run(gpus(1), user=SPEECH)
    over = world.submit(gpus(1), user=NOBODYS)
    assert "2 of the 2 GPUs that no team's quota covers" in world.why(over).reason
    world.run(gpus(1), user=NOBODYS, **loose())


def test_a_job_is_in_the_team_that_it_names_if_its_user_is():
    world = two_teams()
    assert "not in the team 'speech'" in world.submit(gpus(1), user=VISION, sched={"team": "speech"}).note
    assert "not in the team 'speech'" in world.submit(gpus(1), user=VISION, bank="speech").note
    assert "no team 'typo'" in world.submit(gpus(1), user=0, sched={"team": "typo"}).note
    world.run(gpus(1), user=0, bank="speech")
    world.run(gpus(2), user=VISION, bank="some bank")
    assert [each.held["gpus"] for each in team_status.statuses(world.core)] == [2000, 1000]


# What quotas count


def test_shares_of_a_gpu_add_up():
    world = World(gpu_nodes(1), accounts=accounts(team("vision", VISION, gpus=1)))
    jobs = [world.offer(gpus(1), user=VISION, sched={"gpu_share": 0.25}) for _ in range(5)]
    for job in jobs:
        world.core.apply(job.submit, world.now)
    while world.core.decide(world.now):  # World itself takes no GPU to be shared
        pass
    assert len(world.core.running) == 4


def test_a_job_keeps_off_the_gpu_model_that_its_team_has_used_up():
    teams = accounts(team("vision", VISION, gpus=12, gpu_models__h100=4))
    world = World(gpu_nodes(3, properties={"h100": "0-1"}), accounts=teams)
    world.run(gpus(4), user=VISION, constraints={"properties": ["h100"]})
    over = world.submit(gpus(4), user=VISION, constraints={"properties": ["h100"]})
    assert "4 of its 4 h100 GPUs" in world.why(over).reason
    assert world.run(gpus(4), user=VISION).ranks == [2]
    assert world.submit(gpus(1), user=VISION).state == "waiting"


def test_a_range_grows_only_as_far_as_the_quota():
    world = World(gpu_nodes(4), accounts=accounts(team("vision", VISION, gpus=9)))
    assert len(world.run(nodes("1-4"), user=VISION).ranks) == 2


def test_a_whole_node_is_chosen_among_those_that_fit_under_the_cap():
    world = World(machine(("0", "0-1", "0-3"), ("1", "0-7")), accounts=accounts(caps={"gpus": 2}))
    assert world.run(nodes(1)).ranks == [1]
    assert world.submit(nodes(1)).state == "waiting"
    world.run("slot/core")


# Parents


def departments():
    return accounts(
        team("science"),
        team("vision", VISION, gpus=2, parent="science"),
        team("speech", SPEECH, gpus=2, parent="science"),
        team("robots", ROBOTS, gpus=4),
    )


def test_idle_quota_goes_to_a_sibling_first():
    world = World(gpu_nodes(2), accounts=departments())
    for user, size in (ROBOTS, 4), (VISION, 2):
        world.run(gpus(size), user=user)
    lender = world.run(gpus(2), user=SPEECH)
    stranger, sibling = (world.submit(gpus(2), user=user, **loose()) for user in (ROBOTS, VISION))
    world.free(lender)
    assert (sibling.state, stranger.state) == ("running", "waiting")


def test_a_departments_quota_is_taken_back_for_any_of_its_teams_and_then_within_it():
    world = World(gpu_nodes(2), accounts=departments())
    for user, size in (ROBOTS, 4), (VISION, 2):
        world.run(gpus(size), user=user)
    stranger = world.run(gpus(2), user=ROBOTS, **loose())
    sibling = world.submit(gpus(2), user=VISION, **loose())
    assert told_to_go(world) == [stranger]
    world.free(stranger)
    world.submit(gpus(2), priority=99, user=ROBOTS, **loose())
    assert sibling.state == "running" and not told_to_go(world)
    world.submit(gpus(2), user=SPEECH)
    assert told_to_go(world) == [sibling]


def test_a_team_takes_its_quota_back_under_its_parents_limit():
    science, *rest = departments().teams
    world = World(gpu_nodes(2), accounts=accounts(replace(science, limit=limits(gpus=4)), *rest))
    for _ in range(2):
        world.run(gpus(2), user=VISION, **loose())
    owner = world.submit(gpus(2), user=SPEECH)
    assert owner.state == "waiting"
    world.free(*told_to_go(world))
    assert running_by_user(world) == {VISION: 1, SPEECH: 1}


# Gangs


def test_a_gang_counts_whole():
    world = two_teams()
    assert {job.state for job in gang(world, 3, gpus(2), VISION)} == {"waiting"}
    world.run(gpus(4), user=SPEECH)
    borrowers = gang(world, 2, gpus(2), SPEECH, **loose())
    world.submit(gpus(1), user=VISION)
    assert told_to_go(world) == borrowers


def test_a_gang_is_in_one_team_and_under_its_cap():
    world = two_teams()
    terms = {"name": "g", "min": 2}
    jobs = [
        world.submit(gpus(1), user=0, sched={"gang": terms, "team": name}) for name in ("vision", "speech")
    ]
    assert all("different teams" in job.note for job in jobs)
    world = World(gpu_nodes(2), accounts=accounts(caps={"cores": 4}))
    jobs = [world.offer(f"slot/core={cores}", sched={"gang": terms}) for cores in (4, 3, 1)]
    world.tell(*(job.submit for job in jobs))
    assert [job.state for job in jobs] == ["waiting", "running", "running"]
    denied = gang(world, 2, "slot/core=3", VISION)
    assert all("it needs 6 cores, and its user's cap is 4" in job.note for job in denied)


# Caps


def test_a_cap_counts_what_is_held_and_not_what_waits():
    world = World(gpu_nodes(1), accounts=accounts(caps={"gpus": 4}))
    world.run(gpus(2), 7200, user=SPEECH)
    world.submit(gpus(4), user=VISION)
    world.run(gpus(1), 300, user=VISION)


def test_a_node_counts_once_and_a_user_at_the_cap_keeps_to_their_nodes():
    world = World(machine(("0-2", "0-3")), accounts=accounts(caps={"nodes": 1}))
    own = world.run("slot/core=2", user=VISION)
    world.run("slot/core=3", user=SPEECH)
    assert world.run("slot/core", user=VISION).ranks == own.ranks
    over = world.submit("slot/core=2", user=VISION)
    world.run(nodes(1), 90_000, user=ROBOTS)
    world.free(own)
    assert over.ranks == own.ranks


@pytest.mark.parametrize("idle_nodes", [0, 1])
def test_a_user_at_the_cap_preempts_their_own_job(idle_nodes):
    world = World(gpu_nodes(1 + idle_nodes), accounts=accounts(caps={"gpus": 4}))
    low = [world.run(gpus(size), priority=4, **loose()) for size in (1, 2, 1)]
    urgent = world.submit(gpus(2))
    assert urgent.state == "waiting" and told_to_go(world) == [low[1]]
    world.free(low[1])
    assert urgent.state == "running"


def test_a_job_that_was_paused_for_a_cap_goes_on_once_its_cores_fit_again():
    world = World(machine(("0", "0-3"), ("1", "0-3", "0")), accounts=accounts(caps={"cores": 4}))
    low = world.run("slot/core=4", priority=4, **loose("pause"))
    urgent = world.run(gpus(1))
    assert low.ranks != urgent.ranks
    assert low.told == ["Stop"]
    world.free(urgent)
    assert low.told == ["Stop", "Continue"]


def test_a_job_that_was_paused_by_hand_counts_in_full_and_must_end_to_make_room_under_a_cap():
    world = World(machine(("0-1", "0-3")), accounts=accounts(caps={"cores": 4}))
    low = world.run("slot/core=4", priority=4, **loose("pause"))
    world.tell(e.Pause(low.id))
    world.submit("slot/core")
    assert told_to_go(world) == [low]


# Fair share


@pytest.mark.parametrize("policy", ["fcfs", "easy", "sjbf", "swift"])
def test_two_bursts_share_what_comes_free(policy):
    world = World(machine(("0", "0-7")), accounts=accounts(fair_share=True), policy=policy)
    blocker = world.run(nodes(1), user=0)
    for user in (VISION,) * 8 + (SPEECH,) * 8:
        world.submit("slot/core", user=user)
    world.free(blocker)
    assert running_by_user(world) == {VISION: 4, SPEECH: 4}


def test_what_is_idle_is_shared_by_weight():
    teams = accounts(team("vision", VISION, weight=3), team("speech", SPEECH), team("away", 0, gpus=8))
    world = World(gpu_nodes(2), accounts=teams)
    blocker = world.run(nodes(2), user=0)
    for user in (SPEECH,) * 8 + (VISION,) * 8:
        world.submit(gpus(1), user=user, **loose())
    world.free(blocker)
    assert running_by_user(world) == {VISION: 6, SPEECH: 2}


def test_past_usage_orders_jobs_within_a_priority_only_and_fades():
    world = World(machine(("0", "0-3")), accounts=accounts(fair_share=True, half_life=100))
    world.tell(e.PastUsage([("", VISION, 400.0)]))
    blocker = world.run(nodes(1), 9000, user=0, **loose())
    heavy, light = (world.submit(nodes(1), user=user) for user in (VISION, SPEECH))
    assert not told_to_go(world)
    world.free(blocker)
    assert light.state == "running"
    again = world.submit(nodes(1), user=SPEECH)
    world.advance(1000)
    world.free(light)
    assert (heavy.state, again.state) == ("running", "waiting")
    urgent = world.submit(nodes(1), priority=17, user=VISION)
    world.free(heavy)
    assert urgent.state == "running"


# Changes


def test_teams_come_change_and_go_with_jobs_running():
    world = World(gpu_nodes(2))
    borrowers = [world.run(gpus(4), user=VISION, **loose()) for _ in range(2)]
    owner = world.submit(gpus(4), user=SPEECH)
    named = world.submit(gpus(4), user=0, sched={"team": "robots"})
    configure(world, accounts(team("vision", VISION, gpus=8), team("speech", SPEECH), team("robots")))
    assert not told_to_go(world) and named.state == "waiting"
    configure(world, two_teams().settings.accounts)
    assert "no team 'robots'" in named.note
    world.free(*told_to_go(world))
    assert owner.state == "running"
    over = world.submit(gpus(4), user=SPEECH)
    world.free(*(job for job in borrowers if job.state == "running"))
    assert over.state == "waiting"
    configure(world, accounts())
    assert over.state == "running"


def test_why_answers_for_a_job_that_is_still_filed_under_other_teams():
    world = World(gpu_nodes(1))
    world.run(gpus(4))
    job = world.submit("slot=2/[core;gpu]", user=VISION)
    for teams in accounts(team("old", VISION)), accounts(team("new", VISION)), accounts():
        world.core.apply(e.Configure(replace(world.settings, accounts=teams)), world.now)
        assert "the teams have changed" in world.why(job).reason
        world.settle()


def test_a_restart_counts_the_running_jobs_again():
    world = two_teams()
    world.run(gpus(4), user=VISION)
    over = world.submit(gpus(1), user=VISION)
    world.restart()
    assert over.state == "waiting"


def test_an_unknown_count_is_refused_and_too_much_quota_gets_a_warning():
    world = two_teams()
    with pytest.raises(Refused, match=r"teams\.vision: the machine has no count named 'solver'"):
        world.tell(e.Configure(replace(world.settings, accounts=accounts(team("vision", counts__solver=1)))))
    assert not team_status.warnings(world.core) and len(team_status.statuses(world.core)) == 2
    configure(world, accounts(team("vision", gpus=9)))
    (warning,) = team_status.warnings(world.core)
    assert "add up to 9 GPUs, and the machine has 8" in warning
