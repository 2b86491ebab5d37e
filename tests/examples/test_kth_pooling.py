"""examples/kth_pooling.py"""

import re

import kth_pooling


def test_the_median_beats_the_mean_on_wild_readings(capsys):
    kth_pooling.main()
    median, mean = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert median > 95
    assert mean < 70
