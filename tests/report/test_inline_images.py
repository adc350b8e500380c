from countihc.report import inline_images
from countihc.report.inline_images import InlinePreview, allocate_size_budget

LINE_SIZES = (10, 100, 300)


def make_previews(directory, count):
    """Return `count` previews with lines of `LINE_SIZES` bytes. Only the first is urgent."""
    path = directory / "preview.js"
    path.write_bytes(b"".join(b"x" * (size - 1) + b"\n" for size in LINE_SIZES))
    return [InlinePreview(path, sum(LINE_SIZES), is_urgent=index == 0) for index in range(count)]


def test_budget_priority_order(tmp_path, monkeypatch):
    monkeypatch.setattr(inline_images, "SIZE_BUDGET_BYTES", 700)
    previews = make_previews(tmp_path, 5)
    allocate_size_budget(previews)
    assert [len(preview.content) for preview in previews] == [410, 110, 110, 10, 10]


def test_budget_reserved_for_urgent_slides(tmp_path, monkeypatch):
    monkeypatch.setattr(inline_images, "SIZE_BUDGET_BYTES", 800)
    previews = make_previews(tmp_path, 500)
    allocate_size_budget(previews)
    assert previews[0].is_complete
    assert sum(len(preview.content) for preview in previews) == 800
