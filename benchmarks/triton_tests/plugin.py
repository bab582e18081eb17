"""A pytest plugin that sorts the failures of Triton's tests by the statement that failed."""

import re
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

_CAUSES = {
    "looks for Triton's own IR or PTX": r"\.asm\[|\b(ptx|ttir|ttgir|llir)\b|temp_file|\.mlir|[fF]ile[cC]heck",
    "changes a knob": r"knobs",
    "expects Triton's words in an error": r"__cause__|(in |_)err_msg|error_msg|inner_exc|Regex pattern",
    "expects an error where there is none": r"DID NOT RAISE",
}
_OTHER = "fails for another reason"


def _cause(error: pytest.ExceptionInfo[BaseException], item: pytest.Item) -> str:
    tests = item.path.parents[2]  # the folder of conftest.py, whose fixtures may be what fails
    statements = [str(entry.statement) for entry in error.traceback if str(entry.path).startswith(str(tests))]
    text = " ".join([*statements[-1:], error.exconly().partition("\n")[0][:80]])  # the rest may quote a whole program
    return next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, text)), _OTHER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and call.excinfo:
        report.cause = _cause(call.excinfo, item)  # a report's attributes travel from a worker with it
    return report


def pytest_terminal_summary(terminalreporter: Any) -> None:
    passed, failed, errors = (terminalreporter.stats.get(outcome, []) for outcome in ("passed", "failed", "error"))
    reports = {report.nodeid: report for report in failed + errors}  # each worker reports a file that it cannot import
    causes = [(getattr(report, "cause", _OTHER), name.partition("[")[0]) for name, report in reports.items()]
    for cause, count in [("passes", len(passed)), *Counter(cause for cause, _ in causes).most_common()]:
        terminalreporter.line(f"{count:6} {count / max(1, len(passed) + len(causes)):6.1%} {cause}")
    for test, count in Counter(test for cause, test in causes if cause == _OTHER).most_common():
        terminalreporter.line(f"{count:20} {test}")
