"""A question about a site's records gets through wherever a shard would."""

import concurrent.futures
import contextlib
import threading
import types

import portpicker
import pytest

import tffrun
from tests.cluster.proxy import Switch
from tests.workers import wait_until
from tffrun.driver import asking
from tffrun.launch import connect
from tffrun.records.labelling import Labelling
from tffrun.records.selection import Selection
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport import service
from tffrun.transport.connection import Unreachable
from tffrun.transport.endpoint import Endpoint


def test_a_question_outlasts_its_link_and_passes_a_relay(
    start_worker, tmp_path, caplog
):
    (tmp_path / "rows.csv").write_text("x,label\n" + "1,yes\n" * 7)
    switch, address = Switch("north"), f"127.0.0.1:{portpicker.pick_unused_port()}"
    switch.put_through(address)
    start_worker(*switch.flags, f"--data={tmp_path}/rows.csv")

    everything = Selection(["label"], Labelling(["label"]), "by_id", 0, 0)

    def sizes(holders):
        (site,) = holders.everyone()
        return holders.ask(site, str(everything))["sizes"]

    with contextlib.ExitStack() as stack:
        stack.callback(switch.shut)
        cluster = stack.enter_context(tffrun.listen(address, workers=1))
        thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        holders = cluster.holders()
        switch.from_driver.clear()
        switch.hold("replies")
        asked = thread.submit(sizes, holders)
        wait_until(lambda: b"Worker/Ask" in switch.from_driver)
        switch.close()
        switch.put_through(address)

        assert asked.result() == {"rows": 7}
        assert "Lost the worker north" in caplog.text

        with connect.invitation(cluster) as (join, _), join() as guest:
            assert sizes(guest.holders()) == {"rows": 7}


def test_a_worker_that_waiting_will_not_mend_is_not_waited_for():
    link = types.SimpleNamespace(
        endpoint=Endpoint("north"),
        connection=None,
        closed=threading.Event(),
        problem=Unreachable("the token is wrong", is_final=True),
    )

    with pytest.raises(tffrun.Error, match=r"Cannot send north .* the token is wrong"):
        asking.ask(
            link, service.ASK, pb.Question(), (), types.SimpleNamespace(timeout=600)
        )
