"""What each user's launcher on each host has to do."""

from fluxsched.manager.job import StoredJob

Place = tuple[int, str]  # a user and a host


class Station:
    def __init__(self) -> None:
        self.active = 0  # jobs and arrays
        self.unclaimed: dict[int, StoredJob] = {}  # they hold resources, and wait for a keeper
        self.claimed: dict[str, StoredJob] = {}
        self.deserted = False  # its launcher has let a job wait, so its jobs are kept from the scheduler


def place_of(job: StoredJob) -> Place:
    return job.record.user, job.terms.host


class Stations:
    def __init__(self) -> None:
        self.at: dict[Place, Station] = {}
        self.stirred: set[Place] = set()  # where a job has been granted, or the last one has ended

    def of(self, job: StoredJob) -> Station:
        return self.at[place_of(job)]

    def enter(self, job: StoredJob) -> None:
        if (place := place_of(job)) not in self.at:
            self.at[place] = Station()
        self.at[place].active += 1

    def leave(self, job: StoredJob) -> None:
        station = self.of(job)
        station.active -= 1
        if not station.active:
            del self.at[place_of(job)]
            self.stirred.add(place_of(job))

    def granted(self, job: StoredJob) -> None:
        if job.claim:
            self.of(job).claimed[job.claim] = job
        else:
            self.of(job).unclaimed[job.record.id] = job
            self.stirred.add(place_of(job))

    def freed(self, job: StoredJob) -> None:
        station = self.of(job)
        station.unclaimed.pop(job.record.id, None)
        station.claimed.pop(job.claim, None)
        job.claim, job.has_holder = "", False
