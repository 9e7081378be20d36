"""Save Plotly figures as images for the docs."""

from pathlib import Path
from typing import Any

from scripts.browser import launch_browser

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def save_chart(figure: Any, name: str) -> None:
    with launch_browser() as browser:
        page = browser.new_page()
        page.set_content(figure.update_layout(width=760, height=420).to_html())
        page.locator(".js-plotly-plot").screenshot(path=IMAGES / f"{name}.png")
