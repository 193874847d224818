"""Adds up test runs. Arguments come in pairs: a runner's JUnit report, and its exit status."""

import sys
from collections import Counter
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def count(report: str, status: int) -> Counter[str]:
    """A runner that fails without naming a test, or leaves no report, counts as one failure."""
    try:
        counts = Counter(map(outcome, ElementTree.parse(report).iter("testcase")))
    except (OSError, ElementTree.ParseError) as error:
        print(f"A test runner ended with status {status} and no usable report: {error}")
        return Counter(failed=1)
    if status != 0 and not counts["failed"]:
        print(f"The runner behind {report} ended with status {status}.")
        counts["failed"] = 1
    return counts


def main(arguments: list[str]) -> int:
    total = sum(map(count, arguments[::2], map(int, arguments[1::2])), Counter[str]())
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
