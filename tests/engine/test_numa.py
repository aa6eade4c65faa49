from pdserve.engine.numa import numa_env, numa_flags


def test_numa():
    assert numa_flags([1, 0, 1]) == {"--numa-node": ["1", "0", "1"]}
    assert numa_flags([0, 0]) == numa_flags([0, None, 1]) == numa_flags([]) == {}
    assert numa_env(has_numactl=False) == {"SGLANG_NUMA_BIND_V2": "0"}
