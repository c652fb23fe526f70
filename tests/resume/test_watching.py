from types import SimpleNamespace

import pytest

from samerun.resume import watching


@pytest.mark.parametrize(("costs", "looks_again"), [([0, 0, 1], True), ([1], True), ([1] * 5, False)])
def test_one_stalled_look_does_not_blind_the_watcher_but_a_slow_folder_is_spared(
    tmp_path, monkeypatch, costs, looks_again
):
    clock, listing = SimpleNamespace(now=0, cost=0), watching.listing

    def slow_listing(out):
        clock.now += clock.cost
        return listing(out)

    monkeypatch.setattr(watching, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(watching, "listing", slow_listing)
    watcher = watching.FolderWatcher(str(tmp_path))
    for clock.cost in costs:
        watcher.look(now=True)
    (tmp_path / "step-1.npz").write_bytes(b"saved")
    assert watcher.look() == looks_again
