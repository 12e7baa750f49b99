// Draws each chart when it first has a width, since most start out folded away.
(function () {
  "use strict";
  const panels = JSON.parse(document.getElementById("chart-data").textContent);
  const hiddenCases = new Set();
  const widths = new Map();
  const config = {
    displaylogo: false,
    typesetMath: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
  };

  function colour(name) {
    return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  }

  function draw(plot) {
    const panel = structuredClone(panels[plot.dataset.panel]);
    const isShown = (item) => !hiddenCases.has(item.case);
    const axis = { gridcolor: colour("--rule"), zerolinecolor: colour("--rule"), automargin: true, title: { standoff: 8 } };
    const look = {
      font: { family: "system-ui, sans-serif", size: 12, color: colour("--text") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 50, r: 10, t: 22, b: 40 },
      hoverlabel: { bgcolor: colour("--shade"), font: { color: colour("--text") }, namelength: -1 },
      modebar: { bgcolor: "rgba(0,0,0,0)", color: colour("--quiet"), activecolor: colour("--text") },
      legend: { orientation: "h", y: 1, yanchor: "bottom" },
      xaxis: axis,
      yaxis: axis,
    };
    const layout = {
      showlegend: false,
      hovermode: "closest",
      // On a touch screen, a finger must scroll the page. The buttons above a chart turn zooming on.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      ...panel.layout,
      annotations: (panel.layout.annotations || []).filter(isShown),
      template: { layout: look },
      width: widths.get(plot),
      height: plot.clientHeight,
      uirevision: "kept",
    };
    Plotly.react(plot, panel.data.map((trace) => ({ ...trace, visible: isShown(trace) })), layout, config);
  }

  function drawAll() {
    for (const plot of widths.keys()) if (plot.clientHeight) draw(plot);
  }

  const resized = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      const isFolded = target.closest("details:not([open])");
      if (target.clientWidth && !isFolded) {
        widths.set(target, target.clientWidth);
        draw(target);
      }
    }
  });

  function watch(root) {
    for (const plot of root.querySelectorAll(".plot")) {
      resized.unobserve(plot);
      resized.observe(plot);
    }
  }

  function unfoldTarget() {
    const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
    const section = target && target.closest("details");
    if (section) {
      section.open = true;
      target.scrollIntoView();
    }
  }

  document.addEventListener("change", ({ target }) => {
    if (target.matches("select")) {
      const figures = target.parentElement.querySelectorAll("figure");
      for (const figure of figures) figure.hidden = Number(figure.dataset.group) !== target.selectedIndex;
    } else if (target.dataset.case) {
      hiddenCases[target.checked ? "delete" : "add"](Number(target.dataset.case));
      for (const box of document.querySelectorAll(`[data-case="${target.dataset.case}"]`)) box.checked = target.checked;
      drawAll();
    }
  });
  document.addEventListener("toggle", ({ target }) => watch(target), true);
  document.addEventListener("click", ({ target }) => target.hash === location.hash && unfoldTarget());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  addEventListener("hashchange", unfoldTarget);
  watch(document);
  unfoldTarget();
})();
