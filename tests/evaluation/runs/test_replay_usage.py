import pytest

import fairgrid
from evaluation.runs.chat_server import ChatServer, make_completion
from evaluation.runs.run_helpers import read_summary
from fairgrid.evaluation.runs.replay import replay_run
from fairgrid.evaluation.runs.session import IncompleteRunError


def test_replay_counts_tokens_of_finished_and_unfinished_episodes_once(tmp_path):
    reply_count, tokens_per_reply = 64 + 5, 3

    def respond(request_index, body):
        return make_completion("left") if request_index < reply_count else (500, "{}")

    with ChatServer(respond) as server, pytest.raises(IncompleteRunError):
        endpoint = fairgrid.Endpoint("m", server.url, retries=0)
        fairgrid.run_eval(policy=endpoint, text_only=True, tasks=2, concurrency=1, out=tmp_path)
    replayed = replay_run(tmp_path).summary
    assert (replayed["episodes"], replayed["completion_tokens"]) == (1, reply_count * tokens_per_reply)
    assert replayed == read_summary(tmp_path)
