"""`hangless demo`, from the training to the reports that its verdicts point to."""

import re
import sys

from command_line import invoke, invoke_json


def test_the_demo_trains_and_shows_two_verdicts(tmp_path):
    result = invoke("demo", HANGLESS_DIR=str(tmp_path))
    assert (result.exit_code, result.stderr) == (0, "")
    accuracies = dict(re.findall(r"^ +(Gloo|hangless) +([\d.]+)%", result.stdout, re.MULTILINE))
    assert accuracies.keys() == {"Gloo", "hangless"}
    assert all(float(accuracy) > 90 for accuracy in accuracies.values())
    assert "CollectiveError: rank 2 died" in result.stdout
    assert "CollectiveError: rank 2 called a different collective" in result.stdout
    # The verdicts point to reports, so those must stay.
    found = invoke_json("explain", tmp_path, status=1)
    assert (found["cause"], found["other_jobs"]) == ("mismatch", 1)


def test_without_scikit_learn_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    result = invoke("demo")
    assert (result.exit_code, result.stdout) == (2, "")
    assert 'pip install ".[demo]"' in result.stderr
