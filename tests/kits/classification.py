from kits import QUICKLY, TRIPS
from taskzoo.testing import tiny_checkpoint
from taskzoo.testing.contract import Kit


def kit(folder):
    data = folder / "trips.csv"
    data.write_text("text,label\n" + "".join(f"{a} {verb} {b}.,{b}\n" for a, verb, b in TRIPS))
    inputs = ["Ola left Oslo.", "Zed left Oslo.", ["Where?", "Ola saw Quito."], "", "Kim Berg saw San Remo."]
    return Kit("classification", tiny_checkpoint(folder / "base", "mpnet"), data, inputs, 0.95, QUICKLY)
