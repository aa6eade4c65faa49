import re
from collections import defaultdict
from pathlib import Path

import pdserve


def test_no_two_classes_share_a_name():
    root, homes = Path(pdserve.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for name in re.findall(r"^ *class (\w+)[(:\[]", path.read_text(), re.M):
            homes[name].append(str(path.relative_to(root)))
    assert "Deployment" in homes
    shared = {name: paths for name, paths in homes.items() if len(paths) > 1}
    assert shared == {}
