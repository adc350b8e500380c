"""Selecting the preview images that are inlined in the report, within its size budget."""

from dataclasses import dataclass
from pathlib import Path

SIZE_BUDGET_BYTES = 20_000_000
MAX_CONSECUTIVE_MISSES = 20  # After this many lines that do not fit, a pass opens no more files.


@dataclass
class InlinePreview:
    """A slide's `preview.js`, and the `content` of its first `line_count` lines, which are inlined."""

    path: Path
    size_bytes: int
    is_urgent: bool
    content: bytes = b""
    line_count: int = 0

    @property
    def is_complete(self) -> bool:
        """Whether every line is inlined."""
        return len(self.content) == self.size_bytes

    def read_next_line(self, *, max_bytes: int) -> int:
        """Append the next line to `content` if it has at most `max_bytes`, and return the number of bytes appended."""
        with self.path.open("rb") as stream:
            stream.seek(len(self.content))
            line = stream.readline(max_bytes + 1)
        if len(line) > max_bytes:
            return 0
        self.content += line
        self.line_count += 1
        return len(line)


def allocate_size_budget(previews: list[InlinePreview]) -> None:
    """Read every thumbnail of `previews`, then the urgent ones in full, then the others' maps, then their fields."""
    remaining_bytes = SIZE_BUDGET_BYTES
    urgent = [preview for preview in previews if preview.is_urgent]
    for group, line_index in ((previews, 0), (urgent, 1), (urgent, 2), (previews, 1), (previews, 2)):
        # Thumbnails get half the budget, so that even a very large cohort shows the cells of its urgent slides.
        reserved_bytes = SIZE_BUDGET_BYTES // 2 if line_index == 0 else 0
        miss_count = 0
        for preview in group:
            if preview.line_count != line_index or preview.is_complete:
                continue
            byte_count = preview.read_next_line(max_bytes=remaining_bytes - reserved_bytes)
            remaining_bytes -= byte_count
            miss_count = 0 if byte_count else miss_count + 1
            if miss_count == MAX_CONSECUTIVE_MISSES:
                break
