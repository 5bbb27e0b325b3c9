import pytest

import fairgrid
from fairgrid.evaluation.runs.tasks import select_task_ids
from reports import browsers

BROWSERS = [
    pytest.param(browsers.launch_chromium, id="chromium", marks=pytest.mark.needs("chromium", "playwright")),
    pytest.param(browsers.launch_firefox, id="firefox", marks=pytest.mark.needs("firefox-esr", "websockets")),
]


@pytest.fixture(scope="session")
def solutions(doorkey):
    """The id and a shortest win of each of the first tasks that a run plays."""
    references, names = doorkey.reference_solutions(), doorkey.world.actions
    return [
        (task, [names[action] for action in references[task]])
        for task in select_task_ids(doorkey["validation"], 9)
    ]


@pytest.fixture(scope="session")
def run_scripted():
    """Return a function that evaluates a policy which gives `replies` in order."""

    def run_replies(directory, replies, *suite, **options):
        script = iter(replies)
        fairgrid.run_eval(*suite, policy=lambda prompt: next(script), out=directory, **options)
        return directory

    return run_replies


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def tab(browser):
    """The test fails if its page has a script error or loads anything."""
    browser.errors.clear()
    browser.resize(1300)
    yield browser
    browser.evaluate("0")  # flushes the browser's pending events
    assert browser.errors == []
