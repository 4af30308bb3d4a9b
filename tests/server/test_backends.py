"""The server's tests that depend on the back end, again on `landlock`.

SHUTFAST_TEST_BACKENDS names others to run in its place: under scripts/engines, `docker`, or `podman` as root.
"""

import os
import textwrap

import pytest

from ports import test_urls
from server import (
    test_archives,
    test_lifetimes,
    test_live_runs,
    test_named_interpreters,
    test_named_shells,
    test_run_setup,
    test_sandboxes,
    test_watches,
)
from support.engines import ENGINES, beside_engines, config_for
from support.server import Server

BACKENDS = os.environ.get("SHUTFAST_TEST_BACKENDS", "landlock").split(",")


class ServerOn(Server):
    """A server whose every config begins by choosing the back end."""

    def __init__(self, backend, shutfast, scratch):
        is_engine = backend in ENGINES
        super().__init__(beside_engines(shutfast) if is_engine else shutfast, scratch)
        self.choice = config_for(backend) if is_engine else f'backend = "{backend}"\n'

    def configure(self, config):
        super().configure(self.choice + textwrap.dedent(config))


@pytest.fixture(params=BACKENDS)
def own_server(request, shutfast, scratch):
    with ServerOn(request.param, shutfast, scratch) as server:
        yield server


@pytest.fixture
def server(own_server):
    return own_server.start("")


test_damaged_archives = test_archives.test_a_damaged_archive_is_refused_and_changes_nothing
test_abandoned_archives = test_archives.test_an_upload_that_is_abandoned_leaves_nothing
test_archives_put_twice = test_archives.test_links_and_read_only_folders_can_be_put_twice
test_archives_over_the_disk_limit = test_archives.test_a_small_archive_cannot_unpack_past_the_disk_limit
test_pids = test_live_runs.test_a_run_is_listed_with_the_pid_that_it_has_inside
test_signals = test_live_runs.test_a_signal_can_be_handled_and_is_audited
test_terminals = test_live_runs.test_a_terminal_has_a_size_and_ctrl_c_ends_only_its_foreground_job
test_shells = test_named_shells.test_a_shell_keeps_its_state_and_shares_it_with_no_other
test_ending_an_interpreter = (
    test_named_interpreters.test_ending_an_interpreter_ends_its_run_and_no_other_state
)
test_snapshots = test_sandboxes.test_a_snapshot_is_a_copy_that_outlives_its_sandbox
test_ports = test_urls.test_bodies_stream_both_ways_and_websockets_pass
test_ports_beside_an_allow_list = test_urls.test_a_port_works_beside_an_allow_list_and_never_leads_to_the_host
test_idleness = test_lifetimes.test_idleness_stops_processes_and_keeps_files
test_removal_under_a_run = test_lifetimes.test_runs_whose_sandbox_ends_are_told_so_with_their_usage
test_cancelling_during_setup = test_run_setup.test_a_run_cancelled_while_its_files_are_written_never_starts
test_recursive_watches = test_watches.test_a_recursive_watch_follows_folders_that_come_move_and_go
test_watched_uploads = test_watches.test_an_upload_shows_no_temporary_name
