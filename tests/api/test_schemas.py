import json

import pytest
from jsonschema import Draft202012Validator, ValidationError

from fluxsched.api.schema.rpc import encode
from proto import generate
from tests.manager.desk import Desk


def validate(name, message):
    Draft202012Validator(json.loads((generate.FOLDER / f"{name}.json").read_text())).validate(message)


def test_the_schemas_match_the_types():
    assert generate.drift() == [], "run proto/generate.py"


def test_real_messages_follow_their_schemas():
    desk = Desk()
    job, _ = desk.run(duration=60), desk.submit()
    acquire, hello, _, ready, alloc = desk.connect()
    desk.manager.extend(job, 5, desk.now)
    (expiration,) = desk.sent()
    validate("api/job.result", json.loads(encode(job.record)))
    desk.manager.release(job, desk.now)
    for topic, payload in (acquire, hello, ready):
        validate(f"rfc/{topic}.response", payload)
    for topic, payload in (alloc, expiration, *desk.sent()):
        validate(f"rfc/{topic}.request", payload)
    with pytest.raises(ValidationError):
        validate("rfc/job-manager.sched-hello.response", hello[1] | {"R": {"version": 2}})
