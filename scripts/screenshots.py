"""python -m scripts.screenshots [OUTPUT_DIRECTORY]

Regenerate the README's screenshot and animation. With OUTPUT_DIRECTORY, save there instead a
screenshot of every tab in both themes and both viewports.
"""

import io
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import Page, ViewportSize, expect

from ppc.ui.tabs.steer import CURVE_OMEGAS
from scripts.browser import (
    launch_browser,
    open_page,
    run_server,
    select_tab,
    wait_for_preview,
    wait_for_steering,
)

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
VIEWPORTS = {
    "desktop": ViewportSize(width=1280, height=800),
    "phone": ViewportSize(width=390, height=844),
}
ANIMATED_OMEGAS = ("0", "2", "32")
FRAME_MS, HELD_FRAME_MS = 120, 1800


def show_compress_tab(page: Page) -> None:
    select_tab(page, "Compress")
    wait_for_preview(page)
    page.mouse.move(0, 0)


def show_steer_tab(page: Page) -> None:
    select_tab(page, "Steer")
    wait_for_steering(page)
    expect(page.locator("#omega-curve .point")).to_have_count(len(CURVE_OMEGAS))


def record_animation(page: Page) -> None:
    """Rewrite the steered text at each of ANIMATED_OMEGAS."""
    show_steer_tab(page)
    field, frames, durations = page.locator("#omega-toxicity input[type=number]"), [], []
    for omega in ANIMATED_OMEGAS:
        field.fill(omega)
        field.blur()
        page.wait_for_selector("#steering [data-state=writing]")
        is_scored = False
        while not is_scored:
            is_scored = page.locator("#steering .accent .badge").is_visible()
            frames.append(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
            durations.append(HELD_FRAME_MS if is_scored else FRAME_MS)
            page.wait_for_timeout(FRAME_MS)
    palette = frames[-1].quantize(255)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    path = IMAGE_DIRECTORY / "steering.gif"
    first.save(path, save_all=True, append_images=others, duration=durations, loop=0)


def save_every_tab(page: Page, output_directory: Path) -> None:
    actions = {"Compress": show_compress_tab, "Steer": show_steer_tab}
    for tab in "Compress", "Steer", "Evaluate", "History":
        actions[tab](page) if tab in actions else select_tab(page, tab)
        for theme, (name, viewport) in product(("light", "dark"), VIEWPORTS.items()):
            page.evaluate(
                "(isDark) => document.body.classList.toggle('dark', isDark)", theme == "dark"
            )
            page.set_viewport_size(viewport)
            page.wait_for_timeout(1200)  # Plotly redraws after a delay
            path = output_directory / f"{tab.lower()}-{name}-{theme}.png"
            page.screenshot(path=path, full_page=True)


def main(output_directory: Path | None) -> None:
    with (
        TemporaryDirectory() as directory,
        run_server(Path(directory, "db")) as url,
        launch_browser() as browser,
    ):
        page = open_page(browser, url)
        if output_directory:
            save_every_tab(page, output_directory)
            return
        show_compress_tab(page)
        page.screenshot(path=IMAGE_DIRECTORY / "page.png")
        record_animation(page)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
