from operator import attrgetter
from pathlib import Path

import pytest
from msgspec.inspect import DictType, type_info

from fluxsched.daemon.config import (
    FROM_OTHER_TABLES,
    Config,
    ConfigFile,
    changes_needing_restart,
    load_config,
)
from fluxsched.formats.errors import FormatError


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "c.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_times_have_units_and_key_files_are_beside_the_configuration(tmp_path, encoding):
    text = 'version = 1\r\n[manager]\r\ngrace = "2m"\r\ncaps.gpus = 4\r\n[api]\r\nkey = "a.key_secret"\r\n'
    config = load(tmp_path, text, encoding)
    assert (config.manager.grace, config.manager.caps.gpus) == (120, 4)
    assert config.api.key == str(tmp_path / "a.key_secret")
    assert changes_needing_restart(Config(), config) == ["api.key"]


def test_the_keys_that_were_written_are_told_from_defaults(tmp_path):
    assert load(tmp_path, "scheduler.policy = 'easy'").given == {"scheduler", "scheduler.policy"}


@pytest.mark.parametrize(
    ("key", "written", "taken"),
    [
        ("scheduler.overdue_grace", "1e-9", 1),
        ("scheduler.overdue_grace", "inf", 1e12),
        ("scheduler.pause_timeout", "'0.001ms'", 0.01),
        ("manager.half_life", "5e-324", 1),
        ("manager.max_time_limit", "1e-9", 0.01),
    ],
)
def test_an_absurd_time_is_bounded_with_a_warning(tmp_path, key, written, taken):
    config = load(tmp_path, f"{key} = {written}")
    assert attrgetter(key)(config) == taken and key in config.warnings[0]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[scheduler]\npolcy = 'easy'", r"'scheduler\.polcy': did you mean scheduler\.policy\?"),
        ("policy = 'easy'", r"did you mean scheduler\.policy\?"),
        ("[manger]", r"did you mean manager\?"),
        ("[manager.user_caps.0]\ngpu = 1", r"did you mean manager\.user_caps\.0\.gpus\?"),
        ("[[topology.nodes]]\nsorce = 'x'", r"did you mean topology\.nodes\[0\]\.source\?"),
        ("[manager.user_caps]\n0.gpus = 1\n7.gpus = 'x'", r"manager\.user_caps\.7\.gpus: Expected"),
        ("[api.allow]\nroot = 3", r"api\.allow\.root: Expected array"),
        ("[log]\nzzz = 1", "the keys here are level, format"),
        ("[scheduler]\npolicy = 'eazy'", r"scheduler\.policy cannot be 'eazy': did you mean easy\?"),
        ("[scheduler]\nplan_depth = 0", r"scheduler\.plan_depth: Expected int >= 1"),
        (f"[scheduler]\nplan_depth = {2**63}", r"scheduler\.plan_depth is too large"),
        ("[manager]\ngrace = 'soon'", r"manager\.grace: bad duration"),
        ("[manager]\ngrace = nan", r"manager\.grace"),
        ("[manager]\ndefault_time_limit = 9\nmax_time_limit = 8", "longer than"),
        ("[manager.user_caps.no-such-user]", "no user 'no-such-user'"),
        ("version = 2\n[future]", "version is 2.*upgrade"),
        ("[queues.a]\npolicy = 'eazy'", r"queues\.a\.policy cannot be 'eazy': did you mean easy\?"),
        ("[queues.a]\n[queues.b]\nexclusive = 1", r"queues\.b\.exclusive: Expected bool"),
        ("[queues.a]\nnodes = 'n[0-'", r"queues\.a: .*n\[0-"),
        ("scheduler.default_queue = 'b'\n[queues.a]", "default_queue: there is no .* 'b'"),
        ("[scheduler.queues.a]", r"did you mean queues\?"),
        ("version = '1'", "leave out the quotes"),
        ("[log", r"c\.toml: "),
        ("[log]\nlevel\u00a0= 'info'", "line 2 has a no-break space"),
        ("[log]\nlevel = 'info\u200b'", r"U\+200B"),
    ],
)
def test_an_error_names_the_key(tmp_path, text, complaint):
    with pytest.raises(FormatError, match=complaint):
        load(tmp_path, text)


def test_the_manual_has_every_key_and_its_example_is_valid(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "configuration.md").read_text()
    first, queues = (block.removeprefix("toml") for block in manual.split("```")[1::2])
    assert load(tmp_path, first).manager.fair_share and load(tmp_path, queues).scheduler.queues[1].exclusive
    missing = []
    for table in type_info(ConfigFile).fields[1:]:
        named = isinstance(table.type, DictType)
        keys = [key.name for key in getattr(table.type.value_type if named else table.type, "fields", ())]
        if table.name in ("teams", "kubernetes"):  # each has a page of its own
            page = (docs / f"{table.name}.md").read_text()
            missing += [key for key in keys if f"`{key}`" not in page]
        else:
            dotted = [f"{table.name}{'.NAME' * named}.{key}" for key in keys] or [f"{table.name}.NAME"]
            missing += [key for key in dotted if f"`{key}`" not in manual and key not in FROM_OTHER_TABLES]
    assert missing == []
