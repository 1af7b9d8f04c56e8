"""`Options` and the variables that set them: precedence, bad values, and what reaches a group."""

import dataclasses
import math
from datetime import timedelta

import pytest
import torch.distributed as dist
from jobs import all_reduce
from torch.distributed.device_mesh import init_device_mesh

import hangless
from hangless import Options
from hangless._options import resolve


def test_the_public_names():
    assert dir(hangless) == sorted(
        [
            "Cause",
            "CollectiveError",
            "Options",
            "Verdict",
            "abort",
            "get_options",
            "grace",
            "shrink",
            "split_group",
            "steps",
        ]
    )
    assert all(getattr(hangless, name).__doc__ for name in hangless.__all__)


def test_an_argument_beats_the_environment_which_beats_the_default():
    settings = resolve(
        Options(warn_after=timedelta(minutes=1)), {"HANGLESS_WARN_AFTER": "5", "HANGLESS_TIMEOUT": "2.5"}
    )
    assert (settings.warn_after, settings.timeout, settings.abort_timeout) == (60, timedelta(seconds=2.5), 10)


@pytest.mark.parametrize(
    ("environment", "name", "value"),
    [
        ({"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}, "buffer_size", 0),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}, "buffer_size", 9),
        ({"TORCH_FR_BUFFER_SIZE": "9", "HANGLESS_BUFFER_SIZE": "7"}, "buffer_size", 7),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "60"}, "heartbeat_timeout", 60),
        (
            {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "60", "TORCH_NCCL_ENABLE_MONITORING": "0"},
            "heartbeat_timeout",
            math.inf,
        ),
        ({"HANGLESS_HEARTBEAT_TIMEOUT": "5", "TORCH_NCCL_ENABLE_MONITORING": "0"}, "heartbeat_timeout", 5),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "1048576"}, "buffer_size", 100_000),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": " 500 calls"}, "buffer_size", 500),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "-1"}, "buffer_size", 2000),
        ({"TORCH_FR_BUFFER_SIZE": "many", "TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}, "buffer_size", 9),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "0"}, "heartbeat_timeout", math.inf),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "-1"}, "heartbeat_timeout", math.inf),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "off"}, "heartbeat_timeout", math.inf),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "2.5"}, "heartbeat_timeout", 2.5),
        ({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "soon"}, "heartbeat_timeout", 480),
        ({"HANGLESS_DIR": "/data/caf\udce9"}, "dir", "/data/caf\udce9"),
        ({"HANGLESS_WARN_AFTER": "off"}, "warn_after", math.inf),
        ({}, "idle_timeout", math.inf),
        ({"HANGLESS_IDLE_TIMEOUT": "600"}, "idle_timeout", 600),
        ({"HANGLESS_PORTS": "29600-29602"}, "ports", range(29600, 29603)),
        ({"HANGLESS_PORTS": "29600"}, "ports", range(29600, 29601)),
        ({"HANGLESS_WARN_AFTER": ""}, "warn_after", 30),
    ],
)
def test_variables(environment, name, value):
    assert getattr(resolve(Options(), environment), name) == value


@pytest.mark.parametrize(
    "variable",
    [
        "TORCH_FR_BUFFER_SIZE",
        "TORCH_NCCL_TRACE_BUFFER_SIZE",
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC",
        "TORCH_NCCL_ENABLE_MONITORING",
    ],
)
def test_any_value_of_torchs_variables_gives_valid_settings(variable):
    for value in ["", " ", "0", "-0.0", "-5", "1.5", "1e999", "9" * 5000, "nan", "0x10", "\u00b2", "\udcff"]:
        settings = resolve(Options(), {variable: value})
        options = Options(buffer_size=settings.buffer_size, heartbeat_timeout=settings.heartbeat_timeout)
        assert resolve(options, {}) == settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("timeout", 0),
        ("timeout", "soon"),
        ("timeout", math.inf),
        ("warn_after", -1),
        ("warn_after", math.nan),
        ("abort_timeout", True),
        ("buffer_size", 1.5),
        ("buffer_size", -1),
        ("buffer_size", 10**9),
        ("call_sites", "yes"),
        ("idle_timeout", 0),
        ("unreachable_after", 0),
        ("ports", "29699-29600"),
        ("ports", 70000),
        ("ports", "any port"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} must be"):
        Options(**{name: value})
    with pytest.raises(ValueError, match=f"HANGLESS_{name.upper()} must be"):
        resolve(Options(), {f"HANGLESS_{name.upper()}": str(value)})


def test_options_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Options().warn_after = 1


def test_a_misspelt_variable_gets_one_warning(caplog):
    for _ in range(2):
        resolve(Options(), {"HANGLESS_TIMOUT": "5"})
    [record] = caplog.records
    assert "HANGLESS_TIMOUT" in record.message
    assert "did you mean HANGLESS_TIMEOUT" in record.message


def configures(rank, world_size, init_method):
    arguments = {"backend": "hangless", "init_method": init_method, "rank": rank, "world_size": world_size}
    store = dist.FileStore(arguments.pop("init_method").removeprefix("file://"))
    with pytest.raises(TypeError, match=r"hangless\.Options"):
        dist.init_process_group(**arguments, store=store, pg_options={"warn_after": 1})
    dist.init_process_group(**arguments, store=store, pg_options=Options(warn_after=7))
    assert hangless.get_options().timeout == timedelta(minutes=30)
    group = dist.new_group(timeout=timedelta(seconds=90), pg_options=Options(abort_timeout=1))
    own = hangless.get_options(group)
    assert (own.timeout, own.warn_after, own.abort_timeout, own.buffer_size) == (
        timedelta(seconds=90),
        7,
        1,
        50,
    )
    assert hangless.get_options().abort_timeout == 10
    replaced = dist.new_group(timeout=timedelta(seconds=90), pg_options=Options(timeout=5))
    assert hangless.get_options(replaced).timeout == timedelta(seconds=5)
    with pytest.raises(ValueError, match="needs a hangless group"):
        hangless.get_options(dist.new_group(backend="gloo"))
    with pytest.raises(ValueError, match="seconds of grace"), hangless.grace(-1, "no"):
        pass
    all_reduce(group)
    dist.destroy_process_group()


def test_settings_reach_the_groups(jobs):
    jobs.succeed(configures, 2, timeout=None, buffer_size=50)


def configures_a_mesh(rank):
    override = {"dp": ("hangless", Options(warn_after=7)), "tp": ("hangless", Options(timeout=90))}
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"), backend_override=override)
    dp, tp = (hangless.get_options(group) for group in mesh.get_all_groups())
    return dp.warn_after, tp.timeout


@pytest.mark.integration
def test_settings_reach_the_groups_of_a_mesh(jobs):
    assert jobs.succeed(configures_a_mesh, 2) == [(7, timedelta(seconds=90))] * 2
