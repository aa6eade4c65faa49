import pytest
from ruamel.yaml import YAML
from support import ROOT

from pdserve.cluster import indexed_job
from pdserve.cluster.indexed_job import IndexedNode
from pdserve.errors import UsageError

JOB = {"JOB_COMPLETION_INDEX": "1", "NUM_INSTANCES": "2", "MASTER_ADDR": "a.b", "MASTER_PORT": "9"}
SLURM = {"SLURM_NODEID": "2", "SLURM_NNODES": "3", "SLURM_JOB_NODELIST": "gpu[03-04,07],x1"}


def test_kubernetes_and_slurm_give_a_node_its_place():
    assert indexed_job.read(JOB) == IndexedNode(1, 2, "a.b", 9)
    assert indexed_job.read(SLURM) == IndexedNode(2, 3, "gpu03", 6379)
    assert indexed_job.first_host("r[1-2]n[08,10]") == "r1n08"


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({}, "(?s)NUM_INSTANCES is not set.*JOB_COMPLETION_INDEX is not.*MASTER_ADDR is not"),
        (JOB | {"JOB_COMPLETION_INDEX": "2"}, "from 0 to 1"),
        (JOB | {"NUM_INSTANCES": "two"}, "NUM_INSTANCES is 'two'"),
        (JOB | {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        (JOB | {"MASTER_ADDR": "10.0.0.1:6379"}, "with no port"),
        (SLURM | {"SLURM_LOCALID": "1"}, "ntasks-per-node"),
    ],
)
def test_each_variable_is_checked(env, said):
    with pytest.raises(UsageError, match=said):
        indexed_job.read(env)


def test_the_kubernetes_job_sets_what_a_node_reads():
    service, job = YAML(typ="safe").load_all(ROOT / "launch/batch-job.yaml")
    pod = job["spec"]["template"]["spec"]
    env = {each["name"]: each.get("value", "") for each in pod["containers"][0]["env"]}
    member = indexed_job.read(env | {"JOB_COMPLETION_INDEX": "0"})
    assert member.nodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert member.leader == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
