"""The order in which `make test-gpu` runs the tests, so that a run that is cut off has told the most."""

MODULES = (
    "test_nccl_contract",
    "test_cuda_contract",
    "test_programs_with_calls",
    "test_calls_on_streams",
    "test_programs_with_ddp",
    "test_programs_with_shards",
    "test_recovery_on_a_real_gpu",
    "test_faults_on_streams",
    "test_watch_on_a_real_gpu",
    "test_programs_with_compiler",
    "test_programs_with_transformers",
    "test_programs_with_memory",
    "test_programs_with_streams",
    "test_programs_with_thread_state",
    "test_gpu_faults_on_streams",
    "test_graphs_on_streams",
    "test_threads_on_streams",
    "test_torch_features_on_streams",
    "test_groups_on_streams",
    "test_on_a_real_gpu",
    "test_order_on_streams",
)
"""The modules that define tests, the most telling first. Tests of any other module come after these."""

ALONE = (
    # The ranks must reach a call within 1 s of each other.
    "test_a_call_queued_behind_a_long_kernel_is_no_alarm",
    # Its calls must end within 2 s.
    "test_calls_that_are_done_are_no_alarm_while_the_stream_that_waited_for_them_is_busy",
    # An abort must return within 4 s.
    "test_a_kernel_runs_after_destroy_and_the_log_names_the_streams",
    # Each of its 600 calls waits until both ranks have had their turn on the GPU.
    "test_more_calls_than_the_ledger_holds_can_be_in_flight",
)
"""The tests that other jobs on the GPU could fail. They run last, one at a time."""
