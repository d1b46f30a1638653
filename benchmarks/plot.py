"""Draw the output of race.py as a bar chart of the ratios.

python race.py FOLDER | python plot.py FILE.svg
"""

import re
import sys

import matplotlib.pyplot as plt

if len(sys.argv) != 2:
    sys.exit(__doc__)
[summary] = [line for line in sys.stdin if line.startswith("ratio:")]
ratios = {name: float(ratio) for name, ratio in re.findall(r"(\w+) (\d+\.\d+)", summary) if name != "geomean"}

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusile"})
figure, axes = plt.subplots(figsize=(7, 0.9 + 0.35 * len(ratios)), layout="constrained")
axes.bar_label(axes.barh(list(ratios), ratios.values(), color="#3b6ea5"), fmt="%.2f", padding=3)
axes.axvline(1, color="black", linewidth=1, linestyle="--")
axes.invert_yaxis()
axes.margins(x=0.1)
axes.set_xlabel("speed over the faster of ONNX Runtime and OpenVINO")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1], metadata={"Date": None})
