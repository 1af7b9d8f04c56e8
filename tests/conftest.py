import pytest

pytest.register_assert_rewrite("jobs", "never_alarms")


@pytest.fixture
def jobs(tmp_path):
    from jobs import Jobs

    jobs = Jobs(tmp_path / "jobs")
    yield jobs
    jobs.close()
