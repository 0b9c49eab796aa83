"""Random actions in two tabs. After each, the page, the exported labels and the folder agree with a plain reference.

MASKWRIGHT_TEST_PAGE_ACTIONS=2000 gives a longer run, with a new seed for each 200 actions.
"""

import os
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from helpers import understood
from paint_page import settle
from paint_studio import GREY, NAMES, SIZE, colors_at, drag, keys, masks_in, middle, outline_of, shown_classes, tap
from scipy import ndimage

ACTIONS = int(os.environ.get("MASKWRIGHT_TEST_PAGE_ACTIONS", "40"))
NO_LABEL = 255
PIXELS = middle(*((x, y) for y in range(SIZE[0]) for x in range(SIZE[1])))
_OBJECTS_ON_PAGE = """async () => {
    const [{ content }] = (await import("/layers.js")).ink.visible();
    return Array.from(new Uint32Array(content.bytes), (code) => code >> 9).join();
}"""


@dataclass(eq=False)
class Step:
    """Either layers of (pixels, class, object) on an image, or a class's field with its old and new value."""

    image: str | None
    layers: list = field(default_factory=list)
    change: tuple | None = None
    is_undone: bool = False

    @property
    def classes(self):
        return {self.change[0]} if self.change else {number for _, number, _ in self.layers} - {0}


class Reference:
    """A list of steps, drawn in order."""

    def __init__(self):
        self.classes = {number: {"name": f"class {number}", "state": "shown"} for number in (1, 2)}
        self.steps, self.objects = [], 0

    def having(self, *states):
        return [number for number, one in self.classes.items() if one["state"] in states]

    def names(self):
        return [self.classes[number]["name"] for number in self.having("shown")]

    def new_object(self):
        self.objects += 1
        return self.objects

    def labels(self, image, with_objects=True):
        numbers, objects = np.zeros((2, *SIZE), int)
        for step in self.steps:
            for pixels, number, instance in step.layers if step.image == image and not step.is_undone else ():
                if number in (0, *self.having("shown")) and (with_objects or not instance):
                    numbers[pixels], objects[pixels] = number, instance
        return numbers, objects

    def removal(self, image, pixels):
        """The object stays gone whichever class is deleted later, and what lay under it shows again."""
        under = self.labels(image, with_objects=False)[0]
        return [(pixels, 0, 0), *((pixels & (under == number), number, 0) for number in np.unique(under[pixels]))]

    def set(self, number, name, value):
        """Unless two classes would then have one name."""
        before, self.classes[number][name] = self.classes[number][name], value
        is_allowed = len(set(self.names())) == len(self.names())
        self.classes[number][name] = value if is_allowed else before
        return is_allowed

    def toggle(self, step):
        """Undo or redo it, unless that would change what cannot be seen, or hide later work."""
        if step.change:
            number, name, *values = step.change
            old, new = values if step.is_undone else values[::-1]
            now = self.classes[number]
            later = [one for one in self.steps[self.steps.index(step) + 1 :] if not one.is_undone]
            if not step.is_undone and values[1] == "shown" and any(number in one.classes for one in later):
                return False
            if now["state"] == "absent" and old != "absent":
                return False
            if now[name] == old and not self.set(number, name, new):
                return False
        elif not step.classes <= set(self.having("shown")):
            return False
        step.is_undone = not step.is_undone
        return True


class Tab:
    """Each action is done on the page, and in the reference."""

    def __init__(self, studio, reference, rng):
        self.page, self.reference, self.rng = studio.open(), reference, rng
        self.image, self.done, self.undone, self.polygons = NAMES[0], [], [], {}
        self.is_online, self.waiting = True, 0
        self.page.locator("#opacity").fill("1")
        self.page.locator("#size").fill("1.5")  # A width of 3, with which a straight stroke is a rectangle.

    def add(self, *layers, change=None):
        step = Step(None if change else self.image, list(layers), change)
        self.reference.steps.append(step)
        self.done.append(step)
        self.undone.clear()
        self.waiting += not self.is_online

    def pixel(self):
        return self.rng.randrange(2, SIZE[1] - 2), self.rng.randrange(2, SIZE[0] - 2)

    def box(self):
        left, top = self.rng.randrange(SIZE[1] - 12), self.rng.randrange(SIZE[0] - 12)
        return left, top, left + self.rng.randint(4, 12), top + self.rng.randint(4, 12)

    def choose(self, tool):
        number = self.rng.choice(self.reference.having("shown")[:9])
        keys(self.page, str(self.reference.having("shown").index(number) + 1), tool)
        return number

    def line(self):
        (x, y), (other_x, other_y) = self.pixel(), self.pixel()
        end = self.rng.choice([(x, other_y), (other_x, y), (x, y)])
        drag(self.page, *middle((x, y), end))
        (left, right), (top, bottom) = sorted([x, end[0]]), sorted([y, end[1]])
        return outline_of([], (left - 1, top - 1, right + 2, bottom + 2))

    def brush(self):
        number = self.choose("b")
        self.add((self.line(), number, 0))

    def erase(self):
        keys(self.page, "e")
        self.add((self.line(), 0, 0))

    def fill(self):
        number, (x, y), (numbers, _) = self.choose("f"), self.pixel(), self.reference.labels(self.image)
        tap(self.page, *middle((x, y)))
        parts = ndimage.label(numbers == numbers[y, x])[0]
        self.add((parts == parts[y, x], number, 0))

    def polygon(self):
        """It may be left unfinished, for later."""
        number = self.choose("p")
        box, placed = self.polygons.pop(self.image, None) or (self.box(), 0)
        corners = [(box[x], box[y]) for x, y in [(0, 1), (2, 1), (2, 3), (0, 3)]]
        end = self.rng.choice([4, 4, 4, min(placed + 2, 4)])
        tap(self.page, *corners[placed:end])
        if self.rng.random() < 0.25:
            keys(self.page, "Control+z")
            end -= 1
        if end < 4:
            self.polygons[self.image] = box, end
            return
        keys(self.page, "Enter") if self.rng.random() < 0.5 else tap(self.page, corners[0])
        self.add((outline_of([], box), number, self.reference.new_object()))

    def click(self):
        number, box, points = self.choose("s"), None, []
        if self.rng.random() < 0.5:
            box = self.box()
            drag(self.page, box[:2], box[2:])
        else:
            points.append((*self.pixel(), 1))
            tap(self.page, *middle(points[0][:2]))
        inside = outline_of(points, box) & (self.reference.labels(self.image)[1] == 0)
        if not (self.is_online and inside.any()):
            return
        instance = self.reference.new_object()
        self.add((inside, number, instance))
        if self.rng.random() < 0.5:
            points.append((*self.pixel(), 1))
            self.page.keyboard.down("Shift")
            tap(self.page, *middle(points[-1][:2]))
            self.page.keyboard.up("Shift")
            larger = outline_of(points, box) & np.isin(self.reference.labels(self.image)[1], (0, instance))
            self.add(*self.reference.removal(self.image, inside), (larger, number, instance))

    def accept(self):
        """The stand-in predicts class 1."""
        is_free = self.reference.labels(self.image)[0] == 0
        if 1 in self.reference.having("shown"):
            keys(self.page, "a")
            if self.is_online and is_free.any():
                self.add((is_free, 1, 0))

    def edit_objects(self):
        numbers, objects = self.reference.labels(self.image)
        present = sorted(set(objects.flat) - {0})
        if not (present and self.is_online):
            return self.polygon()
        edit = self.rng.choice(["delete", "reclass", "grow", "split", *["merge"] * 2 * (len(present) > 1)])
        first, *others = self.rng.sample(present, 2 if edit == "merge" else 1)
        keys(self.page, "v")
        self.page.keyboard.down("Shift")
        tap(self.page, *middle(*(self.rng.choice(np.argwhere(objects == one))[::-1] for one in (first, *others))))
        self.page.keyboard.up("Shift")
        settle(self.page)
        pixels = objects == first
        number = numbers[pixels][0]
        if edit == "delete":
            keys(self.page, "Delete")
            self.add(
                (pixels, number, 0), *self.reference.removal(self.image, pixels)
            )  # It counts as work on its class.
        elif edit == "merge":
            keys(self.page, "j")
            self.add((objects == others[0], number, first))
        elif edit == "grow":
            keys(self.page, "b")
            self.add((self.line(), number, first))
        elif edit == "split":
            self.split(pixels, number)
        elif (other := self.rng.choice(self.reference.having("shown"))) != number:
            self.page.select_option("#reclass", str(other))
            self.add((pixels, other, first))
        settle(self.page)
        keys(self.page, "Escape")

    def split(self, pixels, number):
        """Only a rectangle has an obvious answer, up to the line itself and the side that is called new."""
        rows, columns = ndimage.find_objects(pixels.astype(int))[0]
        if not pixels[rows, columns].all() or columns.stop - columns.start < 3:
            return
        x = self.rng.randrange(columns.start + 1, columns.stop - 1)
        drag(self.page, (x + 0.5, rows.start - 0.4), (x + 0.5, rows.stop + 0.4))
        settle(self.page)
        instance = self.reference.new_object()
        new, across = self.objects() == instance, np.arange(SIZE[1])
        assert any((new == pixels & side).all() for side in (across < x, across <= x, across >= x, across > x))
        self.add((new, number, instance))

    def change(self, number, name, value):
        before = self.reference.classes[number][name]
        if self.is_online and self.reference.set(number, name, value):
            self.add(change=(number, name, before, value))

    def add_class(self):
        reference, number = self.reference, len(self.reference.classes) + 1
        keys(self.page, "c")
        if self.is_online:
            places = range(len(reference.having("shown", "deleted")) + 1, 999)
            name = next(f"class {place}" for place in places if f"class {place}" not in reference.names())
            reference.classes[number] = {"name": name, "state": "absent"}
            self.change(number, "state", "shown")
            keys(self.page, "Enter")

    def rename_class(self):
        number, name = self.choose("b"), f"bag {self.rng.randrange(1000)}"
        keys(self.page, "F2")
        self.page.keyboard.type(name)
        keys(self.page, "Enter")
        self.change(number, "name", name)

    def delete_class(self):
        if len(self.reference.having("shown")) < 2:
            return self.restore_class()
        number = self.choose("b")
        keys(self.page, "Shift+Delete")
        self.change(number, "state", "deleted")

    def restore_class(self):
        if deleted := self.reference.having("deleted"):
            place = self.rng.randrange(len(deleted))
            self.page.locator("#deleted").evaluate("(list) => (list.open = true)")
            self.page.locator("#deleted button").nth(place).click()
            self.change(deleted[place], "state", "shown")

    def travel(self, key, source, target):
        keys(self.page, "b", key)
        if self.is_online and source:
            if source[-1].image not in (None, self.image):
                self.image = source[-1].image
            elif self.reference.toggle(source[-1]):
                target.append(source.pop())

    def undo(self):
        self.travel("Control+z", self.done, self.undone)

    def redo(self):
        if not self.undone:
            self.undo()
            settle(self.page) if self.is_online else None
        self.travel("Control+Shift+z", self.undone, self.done)

    def next_image(self):
        keys(self.page, "ArrowRight")
        if self.is_online:
            self.image = NAMES[NAMES.index(self.image) - 1]

    def reload(self):
        if self.is_online:
            self.page.reload()
            settle(self.page)
            self.page.locator("#opacity").fill("1")

    def objects(self):
        return np.array(self.page.evaluate(_OBJECTS_ON_PAGE).split(","), int).reshape(SIZE)

    def check(self, colors):
        numbers, objects = self.reference.labels(self.image)
        assert self.page.title().startswith(f"{self.image}.png")
        assert shown_classes(self.page) == self.reference.names()
        assert np.array_equal(self.objects(), objects)
        assert int(f"0{self.page.text_content('#objects')}".split()[0]) == len(set(objects.flat) - {0})
        if not self.polygons.get(self.image, (None, 0))[1]:
            keys(self.page, "m")
            expected = [colors.get(number, "#" + f"{GREY:02x}" * 3) for number in numbers.flat]
            assert colors_at(self.page, PIXELS[1:]) == expected[1:]


WEIGHTS = {
    Tab.brush: 3,
    Tab.erase: 1,
    Tab.fill: 1,
    Tab.polygon: 3,
    Tab.click: 3,
    Tab.accept: 0.3,
    Tab.edit_objects: 5,
    Tab.add_class: 1,
    Tab.rename_class: 1,
    Tab.delete_class: 1,
    Tab.restore_class: 1,
    Tab.undo: 5,
    Tab.redo: 3,
    Tab.next_image: 1.5,
    Tab.reload: 1,
}


def check_files(studio, reference, reads_folder):
    shown = reference.having("shown")
    values = np.full(len(reference.classes) + 1, NO_LABEL)
    values[shown] = range(1, len(shown) + 1)
    labels = {name: reference.labels(name) for name in NAMES if reference.labels(name)[0].any()}
    if not labels:
        return
    exported = masks_in(studio.context.request.get(f"http://127.0.0.1:{studio.port}/labels.zip").body())
    read = understood(studio.out)[1] if reads_folder else {}
    for name, (numbers, objects) in labels.items():
        assert np.array_equal(exported[f"masks/{name}"], values[numbers])
        numbered = np.searchsorted(np.union1d(objects, 0), objects)
        assert np.array_equal(exported.get(f"objects/{name}", np.zeros(SIZE)), numbered)
        assert not reads_folder or np.array_equal(read[name], values[numbers])
    assert all((exported.get(f"masks/{name}", np.array(NO_LABEL)) == NO_LABEL).all() for name in {*NAMES} - {*labels})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(-(-ACTIONS // 200)))
def test_the_page_the_folder_and_the_export_agree_with_a_reference(studio, seed):
    rng, reference = random.Random(seed), Reference()
    tabs = [Tab(studio, reference, rng) for _ in range(2)]
    tab = tabs[0]

    def act():
        (action,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        action = action if reference.having("shown") else Tab.add_class
        print(tabs.index(tab), action.__name__)
        tab.page.bring_to_front()
        action(tab)

    for count in range(1, min(ACTIONS, 200) + 1):
        if rng.random() < 0.25:
            tab = tabs[tabs.index(tab) - 1]
            studio.catch_up(tab.page)
        if count % 20:
            act()
        else:
            for one in tabs:
                studio.catch_up(one.page)
            studio.stop()
            for one in tabs:
                one.is_online, one.waiting = False, 0
                one.page.evaluate("dispatchEvent(new Event('focus'))")
                one.page.get_by_text("does not answer").first.wait_for()
            for tab in rng.choices(tabs, k=6):
                act()
                waiting = sum(one.waiting for one in tabs)
                for one in tabs:
                    one.page.locator("#saved", has_text=f"{waiting} not saved" if waiting else "No server").wait_for()
                assert shown_classes(tab.page) == reference.names()
                assert tab.page.title().startswith(f"{tab.image}.png")
            studio.restart()
            for one in tabs:
                one.is_online = True
            for one in tabs:
                studio.catch_up(one.page)
        tab.page.bring_to_front()
        settle(tab.page)
        for one in tabs if count % 5 == 0 else [tab]:
            if count % 5 == 0:
                studio.catch_up(one.page)
            one.check({painted.number: painted.color for painted in studio.store.painting.classes})
        check_files(studio, reference, reads_folder=count % 5 == 0)
