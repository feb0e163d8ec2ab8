import pytest

from tests.jobs.running import Job


@pytest.fixture
def start(pool, tmp_path_factory):
    jobs, folder = [], tmp_path_factory.mktemp("jobs")

    def start(*arguments, **options):
        jobs.append(Job(pool.context, folder, *arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
