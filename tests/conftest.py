import pytest

pytest.register_assert_rewrite("jobs", "never_alarms", "random_programs")


def pytest_addoption(parser):
    parser.addoption(
        "--hosts", default="", help='spreads the ranks of every job over hosts, as in "ab" or "aab"'
    )


@pytest.fixture
def hosts(request):
    return request.config.getoption("hosts")


@pytest.fixture
def jobs(tmp_path, hosts):
    from jobs import Jobs

    jobs = Jobs(tmp_path / "jobs", hosts)
    yield jobs
    jobs.close()
