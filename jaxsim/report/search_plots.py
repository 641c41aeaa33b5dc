"""How a search went, and the front that it found."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsim.report import charts
from jaxsim.report.quantities import quantity
from jaxsim.search.optimizer.answer import Answer, objective_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def progress_plot(answer: Answer) -> "Figure":
    (name,), history = objective_names(answer.study), answer.history
    values, is_feasible = history[name].to_numpy(float), history["feasible"].to_numpy(bool)
    tried = np.arange(1, len(values) + 1)
    better = np.fmax if answer.study.objectives[0].maximize else np.fmin
    figure, (axes,) = charts.panels(height=3.4)
    charts.points(axes, tried[~is_feasible], values[~is_feasible], color="#b4bcc4", label="breaks a constraint")
    charts.points(axes, tried[is_feasible], values[is_feasible], label="feasible")
    so_far = better.accumulate(np.where(is_feasible, values, np.nan))
    axes.step(tried, so_far, where="post", color=charts.COLORS[1], label="the best so far")
    is_wide = np.nanmax(values) > 10 * np.nanmin(values) > 0
    axes.set(xlabel="designs tried", ylabel=name, yscale="log" if is_wide else "linear")
    charts.legend(axes)
    return figure


def front_plot(answer: Answer) -> "Figure":
    names, feasible = objective_names(answer.study), answer.history[answer.history["feasible"]]
    x, y = np.vstack([[design.objectives for design in answer.front], feasible[names].to_numpy(float)]).T
    labels = [", ".join(quantity(*each) for each in design.variables.items()) for design in answer.front]
    figure, (axes,) = charts.panels(height=4.2)
    charts.front(axes, x, y, np.arange(len(x)) < len(labels), labels)
    axes.set(xlabel=names[0], ylabel=names[1])
    return figure
