"""`hangless offenders` on the events that real jobs have left."""

from command_line import invoke_json
from jobs import all_reduce, die, until

ECC_ERROR = "CUDA error: uncorrectable ECC error encountered"


def fail(rank, culprit, error):
    if rank != culprit:
        all_reduce()
    elif error:
        raise error
    else:
        die()


def test_only_the_host_with_the_bad_gpu_is_excluded(jobs):
    for culprit, error in ((2, RuntimeError(ECC_ERROR)), (0, ValueError("a bug")), (1, None)):
        jobs.run(fail, 3, culprit, error, hosts="aab")
        until(lambda: not jobs.monitors())
    result = invoke_json("offenders", jobs.folder, status=0)
    [bad] = result["hardware"]
    [killed] = result["unexplained"]
    assert (bad["host"], bad["causes"]) == ("host-b", {"raised": 1})
    assert "ECC" in bad["last_summary"]
    assert (killed["host"], killed["causes"]) == ("host-a", {"died": 1})
    assert result["against_no_host"] == {"code": 1, "setup": 0, "other": 0}
    assert (result["exclude"], result["warnings"]) == (["host-b"], [])
