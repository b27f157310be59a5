"""The page in a real browser, inside a frame from which a script can measure it."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.report.reading import FEATURE, TARGET

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --dump-dom""".split()  # noqa: SIM905
FRAMES = """<!doctype html><meta charset="utf-8">
<iframe width="1000" srcdoc="{page}"></iframe><iframe width="360" srcdoc="{page}"></iframe>
<script>
onload = () => document.body.textContent = JSON.stringify([frames[0], frames[1]].map(frame => {{
  const page = frame.document, root = page.documentElement;
  return {{
    text: page.body.innerText,
    title: page.title,
    images: [...page.images].map(image => image.naturalWidth > 0 && image.clientWidth > 250),
    links: [...page.links].map(link => page.querySelector(link.getAttribute("href")) !== null),
    requests: frame.performance.getEntriesByType("resource").length,
    overflow: root.scrollWidth - root.clientWidth,
  }};
}}));
</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_the_page_on_a_desktop_and_a_phone(fitted, tmp_path):
    page = html.escape((fitted.run / "report.html").read_text(encoding="utf-8"))
    Path("frames.html").write_text(FRAMES.format(page=page), encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={tmp_path / 'profile'}"]
    command.append((tmp_path / "frames.html").as_uri())
    dumped = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    desktop, phone = json.loads(html.unescape(re.search("<body>(.*)</body>", dumped.stdout)[1]))
    for seen in desktop, phone:
        assert seen["title"] == "<i>run: A prior fitted to past tasks"
        assert FEATURE in seen["text"]
        assert TARGET in seen["text"]
        assert seen["images"] == [True] * 6
        assert len(seen["links"]) >= 6
        assert all(seen["links"])
        assert (seen["requests"], seen["overflow"]) == (0, 0)
