"""JUnit XML: a suite for each run, and a test case for each id."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradcheck.report.summary import category, conclusion, labels
from gradcheck.report.text import details, printable, verdict
from gradcheck.suite import Record, Run

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(*runs: Run) -> str:
    """It has a failure or an error exactly if some run is not `ok`."""
    root = Element("testsuites", name="gradcheck")
    for run, label in zip(runs, labels(runs), strict=True):
        # Viewers merge tests of the same class and name, so several backends need a class each.
        root.append(_suite(run, label, f"{label}." if len(runs) > 1 else ""))
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    del root.attrib["skipped"]  # Jenkins's schema, junit-10.xsd, allows it only on a suite.
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(run: Run, label: str, prefix: str) -> Element:
    suite = Element("testsuite", name=label, time=f"{run.seconds:.2f}")
    properties = SubElement(suite, "properties")
    backend = run.backend
    facts = {"backend": backend.name, "version": backend.version, "mode": backend.mode, "seed": str(run.seed)}
    for name, value in {**facts, "tested": backend.whose_gradients}.items():
        _add(properties, "property", name=name, value=value)
    for record in run.records:
        case = _add(
            suite, "testcase", classname=prefix + record.op, name=record.id, time=f"{record.seconds:.3f}"
        )
        if category(record) != "pass":
            _outcome(case, record)
    for item in run.skipped:
        case = _add(suite, "testcase", classname=prefix + item.id.partition("/")[0], name=item.id, time="0")
        _add(case, "skipped", message=item.why)
    if run.unfinished or run.missing_shards or not (run.ok or run.unexpected):
        case = _add(suite, "testcase", classname=f"{prefix}gradcheck", name="the run as a whole", time="0")
        _add(case, "error", message=conclusion(run))
    return suite


def _outcome(case: Element, record: Record) -> None:
    result, word = record.result, category(record)
    tag = "skipped" if record.expected else "error" if result.status == "error" else "failure"
    headline = verdict(result) if word == result.status else f"{word}: {verdict(result)}"
    first_line = (record.note or result.message).partition("\n")[0]
    message = f"{headline}: {first_line}" if first_line else headline
    _add(case, tag, type=result.reason or result.status, message=message).text = printable(details(record))


def _add(parent: Element, tag: str, **attributes: str) -> Element:
    return SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
