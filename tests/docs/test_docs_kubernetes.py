"""The page on Kubernetes. The tests play the parts of the Job's controller and the kubelet."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from doc_blocks import covers
from published import events_in

from hangless.record._report import FILE_NAME, read_report

sys.path.append(str(Path(__file__).parents[1] / "netns"))
from pods import open_cluster

PAGE = "docs/how-to/run-on-kubernetes.md"
JOB_LABEL = "batch.kubernetes.io/job-name"
NODE = "worker-7"
TRAIN = """
import os, signal
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"rank {dist.get_rank()} has %d\\n".encode() % total.item())
dist.barrier()
if str(dist.get_rank()) == os.environ["DYING_RANK"]:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture
def cluster(tmp_path):
    with open_cluster(tmp_path) as cluster:
        yield cluster


def variables_of(container, job_name, index, root):
    """The container's variables, with the paths of its volume moved below `root`."""
    fields = {"spec.nodeName": NODE, f"metadata.labels['{JOB_LABEL}']": job_name}
    [mount] = container["volumeMounts"]
    variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": str(index)}
    for each in container["env"]:
        value = each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        is_on_volume = Path(value).is_relative_to(mount["mountPath"])
        variables[each["name"]] = f"{root}{value}" if is_on_volume else value
    return variables


def expand(word, variables):
    return re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], word)


def apply(manifest, cluster, dying_rank=""):
    """Starts the Job's pods, all on one node."""
    service, job = yaml.safe_load_all(manifest.text)
    name = job["metadata"]["name"]
    spec = job["spec"]["template"]["spec"]
    # What it takes for all pods to run at once, and to have names.
    assert job["spec"]["completionMode"] == "Indexed"
    assert job["spec"]["parallelism"] == job["spec"]["completions"]
    assert (service["spec"]["clusterIP"], service["spec"]["selector"]) == ("None", {JOB_LABEL: name})
    assert spec["subdomain"] == service["metadata"]["name"]
    names = [f"{name}-{index}.{spec['subdomain']}" for index in range(job["spec"]["completions"])]
    [container] = spec["containers"]
    (cluster.folder / "train.py").write_text(TRAIN)
    pods = []
    for index, host in enumerate(cluster.add_hosts(*names)):
        variables = variables_of(container, name, index, cluster.folder)
        command = [expand(word, variables) for word in container["command"]]
        pods.append(cluster.start(*command, host=host, DYING_RANK=dying_rank, **variables))
    return pods


def get_pods(command, pods):
    """What that `kubectl` command prints for the pods of the Job "train", which have ended."""
    *words, template = shlex.split(command.replace("\\\n", ""))
    assert words == ["kubectl", "get", "pods", "-l", f"{JOB_LABEL}=train", "-o"]
    states = [{"state": {"terminated": {"message": pod.termination_log}}} for pod in pods]
    found = [{"items": [{"status": {"containerStatuses": [state]}} for state in states]}]
    for key, is_list in re.findall(r"\.(\w+)(\[\*\])?", re.fullmatch(r"jsonpath=\{(.*)\}", template)[1]):
        found = [item for each in found for item in (each[key] if is_list else [each[key]])]
    return found


@covers(PAGE, "kind: Job")
def test_two_pods_on_one_node_finish_and_leave_nothing(block, cluster):
    pods = apply(block, cluster)
    for index, pod in enumerate(pods):
        assert pod.wait() == 0, pod.output
        assert sorted(re.findall(r"rank (\d) has 4", pod.output)) == [str(2 * index), str(2 * index + 1)]
        assert "hangless: " not in pod.output
        assert pod.termination_log == ""
    assert not list(cluster.folder.glob("shared/hangless/*"))


@covers(PAGE, "kind: Job", "kubectl get pods")
def test_a_killed_rank_is_named_in_both_pods_and_its_node_in_one_event(blocks, cluster):
    manifest, kubectl = blocks
    pods = apply(manifest, cluster, dying_rank="3")
    assert [pod.wait() for pod in pods] == [1, 1]
    messages = get_pods(kubectl.text, pods)
    assert [message.startswith("hangless: rank 3 died") for message in messages] == [True, True], messages
    root = cluster.folder / "shared/hangless"
    [event] = events_in(root)
    assert (event["kind"], event["culprits"], event["hosts"]) == ("verdict", [3], [NODE])
    assert (event["scheduler"], event["scheduler_job_id"]) == ("kubernetes", "train")
    assert {read_report(path).verdict.culprits for path in root.glob(f"*/{FILE_NAME}")} == {(3,)}
