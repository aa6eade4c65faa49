import os

from pdserve.process import tree


def test_a_record_from_another_boot_names_nobody(cli):
    from pdserve.store import Store

    with (store := Store("sim")).own():
        store.save("{}", tree.identities([os.getpid()]))
    assert [process.pid for process in store.leftovers()] == [os.getpid()]
    file = store.folder / "processes.json"
    file.write_text(file.read_text().replace(tree.boot_id(), "another"))
    assert store.leftovers() == []
