from pdserve.batch.job import JobProgress
from pdserve.batch.progress_bar import describe


def test_progress_shows_the_rate_and_the_time_left():
    said = "2,000/10,000 rows (20%), 3 failed, 100.0 rows/s, 0:01:20 left"
    assert describe(JobProgress(10000, 2000, 3), 100) == said
