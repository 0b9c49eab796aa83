"""The pages, in a real browser."""

import html
import io
import json
import re
import shlex
import shutil

import numpy as np
import pytest
from helpers import blob_set, cli, noise, same, save, weights, write
from PIL import Image
from sharing import shared_fixture
from starlette.testclient import TestClient

import maskwright
from maskwright import MaskwrightError
from maskwright.apps.serve.answers import Answerer
from maskwright.apps.serve.app import make_app
from maskwright.io.colors import class_colors
from maskwright.reports.charts import curves
from maskwright.reports.examples import save_examples
from maskwright.schema.counts import ImageScores
from maskwright.schema.plan import Plan
from maskwright.schema.results import Review, Suspect
from maskwright.schema.run_folder import Run
from maskwright.schema.scores import Scores

NAMES = ["<b>", "=1+1", "</td><script>alert(1)</script>"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@shared_fixture
def reviewed(folder):
    data = blob_set(folder / "it's <data> $HOME", 5)
    write(data / "classes.txt", "\n".join(NAMES))
    for path in list(data.glob("*/*.png")):
        path.rename(path.with_name(f"<b>{'long' * 30}{path.name}"))
    maskwright.train(data, out=folder / "run", model="tiny", steps=10, ignore=-5)
    maskwright.review(folder / "run", folds=2)
    maskwright.check(data, report=folder / "run" / "check.html")
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.html", "check.html"])
@pytest.mark.parametrize("width", [360, 1280])
def test_a_page_is_offline_quiet_and_fits_the_screen(browser, reviewed, name, width):
    page, complaints = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or complaints.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(what))
    page.goto((reviewed / name).as_uri())
    assert all(text in page.inner_text("main") for text in (*NAMES, "<b>long"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert (
        page.evaluate(
            "Math.min(...[...document.querySelectorAll('main *')].map(e => parseFloat(getComputedStyle(e).fontSize)))"
        )
        >= 12
    )
    page.locator("input[type=range]").fill("20")
    assert page.evaluate("getComputedStyle(document.querySelector('.stack img')).opacity") == "0.2"
    assert complaints == []
    assert page.locator("script").count() == 1


def test_the_servers_page_shows_each_answer_under_its_own_name_and_says_when_there_is_none(browser, trained):
    app = make_app(Answerer(maskwright.load(trained[1])._predictor), None)
    page, asked = browser.new_page(), []
    page.route(
        "**/",
        lambda route: route.fulfill(body=TestClient(app, "http://localhost").get("/").text, content_type="text/html"),
    )
    page.route("**/predict?*", lambda route: asked.append(route))
    page.goto("http://localhost/")
    page.select_option("#output", "json")
    for name in ("slow.png", "quick.png"):
        page.set_input_files("[type=file]", {"name": name, "mimeType": "image/png", "buffer": b""})
        with page.expect_request("**/predict?*"):
            page.click("button")
        page.get_by_text("Predicting").wait_for()
    asked[1].fulfill(json="of the quick one")
    asked[0].fulfill(json="of the slow one")
    page.get_by_text("of the quick one").wait_for()
    assert "slow" not in page.inner_text("#results")
    page.route("**/predict?*", lambda route: route.abort())
    page.click("button")
    page.get_by_text("does not answer").wait_for()


def test_colours_stay_apart_in_chromiums_simulations_of_colour_blindness(browser):
    page = browser.new_page(viewport={"width": 120, "height": 10})
    cells = "".join(
        f'<i style="float:left;width:10px;height:10px;background:#{bytes(c).hex()}"></i>' for c in class_colors(12)
    )
    page.set_content(f'<body style="margin:0">{cells}')
    for kind in ("none", "protanopia", "deuteranopia", "tritanopia"):
        page.context.new_cdp_session(page).send("Emulation.setEmulatedVisionDeficiency", {"type": kind})
        seen = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), float)[5, 5::10]
        assert np.sort(np.linalg.norm(seen - seen[:, None], axis=2))[:, 1].min() > 30


def test_too_few_images_are_said_and_names_stay_text_in_the_table(reviewed):
    assert "Too few images" in (reviewed / "report.html").read_text()
    assert all(
        not cell.startswith("=")
        for line in (reviewed / "scores.csv").read_text().splitlines()
        for cell in line.split(",")
    )


@pytest.mark.slow
@pytest.mark.parametrize("empty", [1, 50])
def test_many_good_parts_bring_up_the_verdicts_and_a_useless_interval_says_why(empty):
    defect = {"name": "defect", "value": 1, "iou": 0.3, "dice": 0.5, "pixels": 9, "interval": (0, 1)}
    verdicts = {"empty_images": empty, "other_images": 50, "as_scored": {"missed": 3, "false_alarms": 1}}
    scores = Scores(
        **dict.fromkeys(("miou", "mean_dice", "accuracy")),
        images=50 + empty,
        classes=(defect | {"name": "background", "value": 0}, defect),
        confusion=(),
        unpredicted=(),
        verdicts=verdicts,
    )
    assert [one.short for one in scores.text.rates] == ["miss rate 6.0%", "false alarm rate 2.0%"] * (empty > 1)
    assert ("Go by the misses" in str(scores)) == (empty > 1)


def test_the_printed_command_repeats_the_run(reviewed, capsys):
    command = html.unescape((reviewed / "report.html").read_text().partition("<pre>")[2].partition("</pre>")[0])
    assert cli(capsys, *shlex.split(command)[1:])[0] == 0
    assert same(weights(reviewed), weights(reviewed.with_name("run-again")))


def test_a_newcomer_is_told_what_the_score_rests_on_and_given_commands_that_run(reviewed, tmp_path, capsys):
    copy = Run(shutil.copytree(reviewed, tmp_path / "it's a run"))
    page = html.unescape(maskwright.report(copy.folder).file.read_text())
    assert "learned from 4 other images" in page
    assert "your labels of 1 held-out validation image" in page
    assert "a Dice of 67" in page
    review, train, compare, predict = (shlex.split(one)[1:] for one in re.findall('class="command">(.*?)</code>', page))
    assert review == ["review", str(copy.folder)]
    assert compare == ["compare", str(copy.folder), train[train.index("--out") + 1]]
    assert cli(capsys, *train, "--dry-run")[0] == 0
    images = save(tmp_path / "new/a.png", noise()).parent
    assert cli(capsys, *(images if word == "IMAGES" else word for word in predict))[0] == 0


def test_a_report_needs_no_data_or_weights_and_replaces_no_other_file(reviewed, tmp_path):
    copy = shutil.copytree(reviewed, tmp_path / "run", ignore=shutil.ignore_patterns("model*", "checkpoints", "*.html"))
    assert "Worst images" in maskwright.report(copy).file.read_text()
    with pytest.raises(MaskwrightError, match="no report of"):
        maskwright.report(copy, out=write(tmp_path / "thesis.html", "mine"))


@pytest.mark.slow
def test_even_noise_keeps_a_page_under_its_size(reviewed, tmp_path):
    copy = Run(shutil.copytree(reviewed, tmp_path / "run"))
    names = [f"{number}.png" for number in range(12)]
    scored = ImageScores.load(copy.images)
    scored.replace(images=tuple(scored.images[0].replace(name=name) for name in names)).save(copy.images)
    photo = noise(size=(520, 520))
    layers = {"photo": photo, "truth": photo[..., 0] % 3, "predicted": photo[..., 1] % 3}
    save_examples(copy.examples, dict.fromkeys(names, layers))
    save(copy.review_pictures / "noise.jpg", noise(size=(520, 1560)), quality=100)
    suspect = Suspect(image="a", score=1, reason="", box=(0, 0, 1, 1), picture="noise.jpg")
    Review(suspects=[suspect] * 500).save(copy.review)
    page = maskwright.report(copy.folder).file.read_text()
    assert page.count("data:image/") == 12 * 4 + 12
    assert 3e6 < len(page) < 11e6


def test_pictures_follow_the_score_and_commands_are_set_as_code(reviewed, tmp_path):
    copy = Run(shutil.copytree(reviewed, tmp_path / "run"))
    Scores.load(copy.scores).replace(miou=0.1, note="Try `maskwright <review>`.").save(copy.scores)
    page = maskwright.report(copy.folder).file.read_text()
    assert page.index("Worst images") < page.index("<h2>Classes")
    assert "<code>maskwright &lt;review&gt;</code>" in page
    assert "`" not in page


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([0.973], ["98", "97"]),
        ([1.0, 1.0], ["100", "99"]),
        ([0.9996, 0.9999], ["100", "99"]),
        ([0.0], ["1", "0"]),
        ([0.12, 0.87], ["100", "80", "60", "40", "20", "0"]),
        ([0.951, 0.975], ["98", "97", "96", "95"]),
    ],
)
def test_a_short_curve_has_round_ticks_within_the_scale(reviewed, tmp_path, values, ticks):
    rows = [json.dumps({"step": step, "val_miou": value}) for step, value in enumerate(values)]
    (chart,) = curves(write(tmp_path / "metrics.jsonl", "\n".join(rows)), Plan.load(reviewed / "plan.json"))
    assert chart.ticks == ticks
