"""`hangless demo`: training on both backends, a fault under watch, two on the backend, and a recovery."""

from __future__ import annotations

from importlib.util import find_spec

from hangless.cli._terminal import (
    CommandError,
    Table,
    busy,
    duration,
    print_notice,
    print_text,
    print_verdict,
)
from hangless.cli.bench._jobs import BACKENDS, TITLES, run_job
from hangless.diagnosis import _text as text
from hangless.testing.processes._launch import preload

# The timeout of the jobs that are broken. It is long, to show that the verdicts do not wait for it.
_GROUP_TIMEOUT = 60.0
# The demo fails if a backend's accuracy is lower than this, or if the two differ by more than the gap.
_MIN_ACCURACY = 0.9
_MAX_ACCURACY_GAP = 0.02


def run_demo() -> bool:
    """Run the five parts of the demo, and return whether each went as it should.

    Torch is imported only inside the parts, so that the first line appears at once.
    """
    if find_spec("sklearn") is None:
        raise CommandError(
            "the demo needs scikit-learn, which the 'demo' extra brings\n"
            'in a clone of hangless, run: pip install ".[demo]"'
        )
    passed = [
        _train("1. Two ranks train a digit classifier with DDP"),
        _show_watched_fault(
            "2. Stock Gloo, watched: of three ranks, rank 2 takes another branch", "wrong-collective"
        ),
        _show_fault("3. The hangless backend: rank 2 is killed while the others wait for it", "killed"),
        _show_fault(
            "4. The hangless backend: rank 2 calls broadcast while the others call all_reduce",
            "wrong-collective",
        ),
        _show_recovery("5. Recovery: a rank is killed in a training loop that uses hangless.steps()"),
    ]
    if all(passed):
        print_text("\nWatch your own job:  hangless run --watch --nproc-per-node 2 train.py")
        print_text('Use the backend:     dist.init_process_group("hangless")')
        print_text("Recover from faults: for step in hangless.steps(total, model=model, ...)")
        print_text("The last report:     hangless explain")
        print_text("More faults:         hangless bench faults")
    return all(passed)


def _train(title: str) -> bool:
    """Train on each backend and print the results. Return whether both reached the same, good accuracy."""
    print_text(f"{title}\n", "bold")
    with busy("loading torch and the data"):
        from hangless.cli.demo._digits import EPOCHS, load_digits, train

        data, held_out = load_digits()
    preload("torch._dynamo")  # DDP and the optimizer would import it in every rank.
    table = Table(("backend", "<8"), ("accuracy", ">9"), ("step time", ">10"), indent=3)
    accuracies = []
    for backend in BACKENDS:
        with busy(f" training on {TITLES[backend]}"):
            trained = run_job(train, 2, backend, data, held_out)[0]
        table.row([TITLES[backend], f"{trained.accuracy:.1%}", duration(trained.step_seconds)])
        accuracies.append(trained.accuracy)
    counts = f"{EPOCHS} epochs on {len(data.labels)} images, accuracy on {len(held_out.labels)} others"
    print_text(f"\nscikit-learn's digits: {counts}; median step.", "dim", indent=3)

    if min(accuracies) < _MIN_ACCURACY or max(accuracies) - min(accuracies) > _MAX_ACCURACY_GAP:
        print_notice(f"both backends should reach the same accuracy, above {_MIN_ACCURACY:.0%}")
        return False
    return True


def _show_watched_fault(title: str, name: str) -> bool:
    """Play the fault `name` on stock Gloo under watch and print the verdict. Return whether it was right."""
    from hangless.cli.demo._faults import FAULTS
    from hangless.cli.demo._play import play_watched
    from hangless.cli.demo._scoring import is_report_right

    print_text(f"\n{title}\n", "bold")
    fault = FAULTS[name]
    with busy(" starting the ranks"):
        reported = play_watched(fault, _GROUP_TIMEOUT, keep_report=True)
    if reported:
        took = duration(reported.seconds)
        print_text(
            f"hangless reported this {took} later (torch hangs until the timeout, {_GROUP_TIMEOUT:g} s):\n",
            indent=3,
        )
        print_verdict(reported.verdict.message, indent=3)
        if is_report_right(fault, reported):
            return True
    print_notice(
        f"the watched job should have got the verdict '{fault.cause}' on {text.ranks(fault.culprits)}"
    )
    return False


def _show_fault(title: str, name: str) -> bool:
    """Play the fault `name` on hangless and print what the ranks caught. Return whether that was right."""
    from hangless.cli.demo._faults import FAULTS
    from hangless.cli.demo._play import play
    from hangless.cli.demo._scoring import is_right, score

    print_text(f"\n{title}\n", "bold")
    fault = FAULTS[name]
    with busy(" starting the ranks"):
        run = play(fault, "hangless", _GROUP_TIMEOUT, keep_report=True)  # The verdict points to its report.
    result = score(fault, run)
    took = "" if result.seconds is None else f" {duration(result.seconds)} later"
    for error, ranks in text.fold(result.errors.items()).items():
        print_text(
            f"{text.ranks(ranks).capitalize()} caught this{took} (the timeout is {_GROUP_TIMEOUT:g} s):\n",
            indent=3,
        )
        print_verdict(error, indent=3)
    if not is_right(fault, result):
        print_notice(f"every waiting rank should have got the verdict '{fault.cause}' ({result.outcome})")
    return is_right(fault, result)


def _show_recovery(title: str) -> bool:
    from hangless.cli.demo._recovery import show_recovery

    print_text(f"\n{title}\n", "bold")
    return show_recovery()
