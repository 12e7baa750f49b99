// Draws each chart and fits each table when it first has a width, since most start out folded away.
// The controls are the only state, so a browser that restores them cannot make them disagree with the charts.
(function () {
  "use strict";
  const panels = JSON.parse(document.getElementById("chart-data").textContent);
  const config = { displayModeBar: false, typesetMath: false };
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const isVisible = (element) => element.clientWidth && !element.closest("details:not([open])");
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

  function hiddenCases(chart) {
    return new Set(all("[data-case]:not(:checked)", chart).map((box) => Number(box.dataset.case)));
  }

  function draw(plot) {
    const chart = plot.closest(".chart");
    const panel = structuredClone(panels[plot.dataset.panel]);
    const hidden = hiddenCases(chart);
    const isShown = (item) => !hidden.has(item.case);
    // On a touch screen, a finger scrolls the page unless the reader has asked to zoom.
    const zooms = !matchMedia("(pointer: coarse)").matches || chart.querySelector(".zoom input").checked;
    const axis = { gridcolor: colour("--rule"), zerolinecolor: colour("--rule"), automargin: true, title: { standoff: 8 } };
    const look = {
      font: { family: "system-ui, sans-serif", size: 12, color: colour("--text") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 50, r: 10, t: 22, b: 40 },
      hoverlabel: { bgcolor: colour("--shade"), font: { color: colour("--text"), size: 12 }, namelength: -1 },
      legend: { orientation: "h", y: 1, yanchor: "bottom" },
      annotationdefaults: { bgcolor: colour("--page") },
      xaxis: axis,
      yaxis: axis,
    };
    const layout = {
      showlegend: false,
      hovermode: "closest",
      dragmode: zooms && "zoom",
      ...panel.layout,
      annotations: (panel.layout.annotations || []).filter(isShown),
      template: { layout: look },
      width: plot.clientWidth,
      height: plot.clientHeight,
      uirevision: String(zooms), // turning the zoom off undoes it
    };
    const isNew = !plot.data;
    Plotly.react(plot, panel.data.map((trace) => ({ ...trace, visible: isShown(trace) })), layout, config);
    if (isNew) plot.on("plotly_hover", () => keepTipsInside(plot));
  }

  function keepTipsInside(plot) {
    const frame = plot.getBoundingClientRect();
    for (const tip of all(".hovertext", plot)) {
      tip.style.translate = "";
      const box = tip.getBoundingClientRect();
      const shift = (start, end) => Math.max(frame[start] - box[start], Math.min(0, frame[end] - box[end]));
      tip.style.translate = `${shift("left", "right")}px ${shift("top", "bottom")}px`;
    }
  }

  function fit(frame) {
    const table = frame.firstElementChild;
    for (const classes of ["", "tight", "cards"]) {
      table.className = classes;
      if (table.offsetWidth <= frame.clientWidth) break;
    }
  }

  // Shows the chosen group's panels, but for those with nothing left. The last case that they show cannot be hidden.
  function follow(chart) {
    const group = chart.querySelector("select")?.selectedIndex ?? 0;
    const casesOf = (figure) => panels[figure.querySelector(".plot").dataset.panel].data.map((trace) => trace.case);
    const chosen = all(`figure[data-group="${group}"]`, chart);
    const cases = new Set(chosen.flatMap(casesOf));
    const boxes = all("[data-case]", chart);
    for (const box of boxes) box.parentElement.hidden = !cases.has(Number(box.dataset.case));
    const own = boxes.filter((box) => !box.parentElement.hidden);
    if (!own.some((box) => box.checked)) for (const box of own) box.checked = true;
    const checked = own.filter((box) => box.checked);
    for (const box of own) box.disabled = box.checked && checked.length === 1;
    const hidden = hiddenCases(chart);
    for (const figure of all("figure", chart)) {
      const isEmptied = casesOf(figure).length > 0 && casesOf(figure).every((each) => hidden.has(each));
      figure.hidden = !chosen.includes(figure) || isEmptied;
    }
  }

  function layOut(root = document) {
    all(".scroll", root).filter(isVisible).forEach(fit);
    all(".plot", root).filter(isVisible).forEach(draw);
  }

  function followAll() {
    all(".chart").forEach(follow);
    layOut();
  }

  function unfoldTarget() {
    const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
    const section = target && target.closest("details");
    if (section) {
      section.open = true;
      target.scrollIntoView();
    }
  }

  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width !== (width = document.body.clientWidth)) requestAnimationFrame(() => layOut());
  }).observe(document.body);

  let folded = [];
  addEventListener("beforeprint", () => {
    folded = all("details:not([open])");
    for (const section of folded) section.open = true;
    document.body.classList.add("printed");
    layOut();
  });
  addEventListener("afterprint", () => {
    for (const section of folded) section.open = false;
    document.body.classList.remove("printed");
    layOut();
  });

  document.addEventListener("change", ({ target }) => {
    const chart = target.closest(".chart");
    follow(chart);
    layOut(chart);
  });
  document.addEventListener("toggle", ({ target }) => layOut(target), true);
  document.addEventListener("click", ({ target }) => target.hash === location.hash && unfoldTarget());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => layOut());
  addEventListener("hashchange", unfoldTarget);
  addEventListener("pageshow", followAll);
  followAll();
  unfoldTarget();
})();
