from pdserve import urls


def test_a_url_is_parted_from_its_route():
    parts, *rest = urls.parse(" v1:80/a/v1/chat/completions/ ")
    assert (parts.geturl(), *rest) == ("http://v1:80/a/v1", "v1", 80, "/chat/completions")
