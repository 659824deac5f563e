"""Tests of the pages in headless Chromium, against a running fleet. SUNWARD_SCREENSHOTS=FOLDER saves screenshots."""

import os
import shutil
import subprocess
import unittest
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

SCRIPT = "<script>alert(1)</script><img src=x>"
SCREENS = {
    "light": {"color_scheme": "light", "viewport": {"width": 1280, "height": 800}},
    "dark-phone": {"color_scheme": "dark", "viewport": {"width": 360, "height": 740}},
}


def sunward(words, *more):
    command = [os.environ["SUNWARD"], *words.split(), *more]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def setUpModule():
    global browser, link, base, moving, waiting
    playwright = sync_playwright().start()
    unittest.addModuleCleanup(playwright.stop)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    expect.set_options(timeout=60_000)
    link = sunward("dashboard")
    base = link.split("?")[0]
    sunward("run --name =1+1 --deadline 2d -- true")
    sunward("submit --gpus 1 -- sleep 600")
    # This job saves once and then ignores its signal, so its move stays in progress.
    script = f"""trap '' TERM; echo 1 > $SUNWARD_CHECKPOINT_DIR/step; touch $SUNWARD_CHECKPOINT_READY
        printf '\\033[31m{SCRIPT}\\033[0m \\033]0;title\\007\\n'; touch {Path.cwd()}/begun; sleep 600"""
    moving = sunward("submit --gpus 8 --resumable --grace 10m --name", SCRIPT, "--", "bash", "-c", script)
    subprocess.run(["timeout", "60", "sh", "-c", "until [ -e begun ]; do sleep 0.05; done"], check=True)
    sunward(f"migrate {moving} --to oslo")
    waiting = sunward("submit --gpus 8 --nodes 2 --regions tokyo --name", "a\x1b[2J\u202eb", "--", "true")


class Pages(unittest.TestCase):
    def open(self, url, screen="light", **more):
        context = browser.new_context(**SCREENS[screen], **more)
        self.addCleanup(context.close)
        page, troubles = context.new_page(), []
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda it: it.url.startswith((base, url)) or troubles.append(it.url))
        self.addCleanup(lambda: self.assertEqual(troubles, []))
        page.goto(url)
        return page

    def look(self, page, name, screen):
        self.assertLessEqual(
            page.evaluate("document.documentElement.scrollWidth"), page.viewport_size["width"], name
        )
        self.assertEqual(page.locator("main script, main img").count(), 0)
        red = page.evaluate("getComputedStyle(document.body).backgroundColor").split("(")[1].split(",")[0]
        self.assertEqual(int(red) < 128, screen.startswith("dark"))
        if folder := os.environ.get("SUNWARD_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{screen}.png", full_page=True)

    def test_each_page_shows_its_facts_and_fits_each_screen(self):
        pages = [
            ("overview", "", ["9 of 16 GPUs", f"tokyo → oslo {moving}", SCRIPT, "=1+1"]),
            ("queue", "queue", [waiting, r"a\u{1b}[2J\u{202e}b", "1 in tokyo"]),
            ("jobs", "jobs?state=succeeded", ["=1+1", "exited with code 0"]),
            (
                "job",
                f"jobs/{moving}",
                [SCRIPT + r" \u{1b}]0;title\u{7}", "attempt 1 in tokyo", "with 2 B. Its work"],
            ),
            ("waiting", f"jobs/{waiting}", ["Why the job is waiting", "not yet", "never"]),
            ("forecast", "forecast", ["Actual", "was within the likely range, rounded to whole GPUs, in"]),
            ("plan", "plan?region=lima", ["lima-spot", "$2.00", "The next 72 hours in lima"]),
            ("teams", "teams?by=user", ["research", "1/1", "GPU-hours per day"]),
        ]
        for screen in SCREENS:
            page = self.open(link, screen)
            for name, path, facts in pages:
                page.goto(base + path)
                for fact in facts:
                    expect(page.locator("main")).to_contain_text(fact)
                self.look(page, name, screen)

    def test_the_first_page_has_each_regions_sky_and_the_way_of_a_move(self):
        page = self.open(link)

        self.assertEqual(page.url, base)
        expect(page.locator(".routes path")).to_have_count(1)
        expect(page.locator(".timeline li")).to_have_count(3)
        for row in page.locator(".timeline li").all():
            place, light = row.evaluate(
                "it => [it.querySelector('.place').innerText, it.querySelector('.orb').ariaLabel]"
            )
            hour = int(place[-5:-3])
            self.assertIn(
                light,
                ["day"] if 8 <= hour < 17 else ["night"] if not 5 <= hour < 19 else ["dusk", "day", "night"],
            )

    def test_a_page_keeps_up_by_itself_without_losing_what_is_typed_and_can_be_paused(self):
        page = self.open(link)
        page.goto(base + "jobs")
        page.get_by_label("A job's id").press_sequentially("tokyo-")

        fresh = sunward("submit --hold -- true")
        expect(page.get_by_role("link", name=fresh)).to_be_visible()

        page.keyboard.type("1\n")
        expect(page.locator("h1")).to_contain_text("tokyo-1 =1+1")
        page.get_by_role("button", name="Live").click()
        expect(page.get_by_role("button", name="Paused")).to_be_visible()

    def test_a_page_that_cannot_be_refreshed_says_how_old_it_is_and_comes_back(self):
        page = self.open(link)

        page.evaluate("() => { [window.kept, window.fetch] = [fetch, () => Promise.reject()] }")
        expect(page.get_by_role("status")).to_contain_text("This page was last updated at")

        page.evaluate("() => { window.fetch = kept }")
        expect(page.locator("#offline")).to_be_hidden()

    def test_the_keyboard_alone_reaches_a_job(self):
        page = self.open(link)

        for wanted in ["Queue", waiting]:
            for _ in range(20):
                page.keyboard.press("Tab")
                if page.evaluate("document.activeElement.textContent") == wanted:
                    break
            self.assertEqual(page.evaluate("getComputedStyle(document.activeElement).outlineStyle"), "solid")
            with page.expect_navigation():
                page.keyboard.press("Enter")

        self.assertEqual(page.url, f"{base}jobs/{waiting}")

    def test_times_are_the_readers_own(self):
        page = self.open(link, timezone_id="Asia/Kathmandu")

        utc, shown = page.locator("time").first.evaluate("it => [it.dateTime, it.textContent]")

        self.assertEqual(int(shown[-5:-3]), (int(utc[14:16]) + 45) % 60)

    def test_the_report_is_one_file_with_the_figures_of_the_terminal(self):
        Path("<img src=x>.toml").write_text("planner.waits = false")
        policies = ["--policy", "<img src=x>.toml", "--policy", "queue-per-region"]
        said = sunward("simulate --forecast none --report report.html --policy default", *policies)
        spends = next(line for line in said.splitlines() if line.startswith("Spend")).split()[1:]

        for screen in SCREENS:
            page = self.open(Path("report.html").absolute().as_uri(), screen)
            figures = page.get_by_role("group", name="Figures")
            expect(figures.locator("tbody tr").first.locator("td")).to_have_text(["Spend", *spends])
            expect(figures).to_contain_text("<img src=x>.toml")
            expect(page.locator("h1")).to_contain_text("less on rent and egress than a queue per region")
            expect(page.get_by_role("group", name="Moves").locator("tbody tr").first).to_contain_text("→")
            expect(page.get_by_role("group", name="Reservations")).to_contain_text("% busy")
            self.assertEqual(page.locator("svg.plot").count(), 2 * page.locator("h3").count())
            self.look(page, "report", screen)
