"""The pages of `torch.cuda._memory_viz`, each of which carries its snapshot."""

import base64
import binascii
import re

from memprof.errors import FileError

_SNAPSHOT = re.compile(rb'"base64":\s*"([^"]*)"')


def snapshot_in(page: bytes) -> bytes:
    found = _SNAPSHOT.search(page)
    if found is None:
        raise FileError(
            "it is a web page with no whole allocator snapshot in it. Of pages, memprof opens "
            "those of torch.cuda._memory_viz. Otherwise give it the trace that the page was made "
            "from, or download the raw file and not the page that shows it."
        )
    try:
        return base64.b64decode(found[1])
    except binascii.Error as error:
        raise FileError(
            f"the snapshot in this page is damaged ({error}). Copy it again."
        ) from error
