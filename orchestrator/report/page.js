"use strict";
const PANELS = 6, ROWS = 50, GREY = "#777777";
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star"];
const SIGNS = ["●", "■", "◆", "▲", "▼", "✚", "✖", "★"];
const KIND_SIGNS = {dashed: "╌╌", crosses: "×", steps: "━", bars: "■", cells: "■"};
let data, pointsById;

async function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), c => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Plotly reads tags in a text, and these texts are the user's.
const plain = text => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const shown = value => value === null ? "" : typeof value !== "number" ? String(value)
  : Number.isInteger(value) || Math.abs(value) >= 1000 ? value.toFixed(0) : String(+value.toPrecision(4));

function tip(id) {
  const row = pointsById.get(id), columns = data.points.columns;
  const lines = columns.map((key, at) => row[at] === null || row[at] === false || key === "status" ? "" : `${key}: ${shown(row[at])}`);
  return lines.filter(Boolean).map(plain).join("<br>");
}

function tracesOf(series, panel) {
  const {x, y, kind, low, high} = series, color = data.colours[series.colour] ?? GREY;
  const base = {x, y, name: plain(series.label), line: {color}, marker: {color}, mode: "lines", hoverinfo: "x+y+name"};
  if (series.points) Object.assign(base, {hovertext: series.points.map(tip), hoverinfo: "text"});
  if (kind === "guide") return [{...base, hoverinfo: "skip", line: {color: "black", width: 1, dash: series.label === "1×" ? "solid" : "dot"}}];
  if (kind === "dashed") return [{...base, opacity: 0.6, line: {color, width: 1.3, dash: "dash"}}];
  if (kind === "crosses") return [{...base, mode: "markers", marker: {color, symbol: "x-thin-open", size: 8}}];
  if (kind === "steps") return [{...base, line: {color, shape: "hv"}}];
  if (kind === "bars") return [{...base, type: "bar", orientation: "h", width: 0.7, hovertext: series.texts.map(plain), hoverinfo: "x+text"}];
  if (kind === "cells") return [{...base, type: "bar", y: y.map(() => 0.94), base: y.map(v => v - 0.47), width: 0.94,
    text: series.texts, textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: {color: "white"}}];

  const crowded = x.length > (kind === "line" ? 30 : 300), symbol = SYMBOLS[series.colour], traces = [];
  const fill = series.hollow ? series.hollow.map(hollow => hollow ? "white" : color) : color;
  Object.assign(base, {
    mode: kind !== "line" ? "markers" : crowded ? "lines" : "lines+markers",
    marker: crowded ? {color, size: 3, opacity: 0.5} : {color: fill, symbol, size: 8, line: {color, width: 1.3}},
  });
  if (low && kind === "line") {
    traces.push({x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()], mode: "none", fill: "toself", fillcolor: color + "2e", hoverinfo: "skip"});
  } else if (low && !crowded) {
    const values = panel.y.names ? x : y;
    base[panel.y.names ? "error_x" : "error_y"] = {
      array: high.map((end, at) => end - values[at]), arrayminus: low.map((end, at) => values[at] - end), color, width: 0, thickness: 1.3};
  }
  if (series.crossing !== null) {
    traces.push({x: [series.crossing], y: [1], mode: "markers", marker: {color, symbol: "circle-open", size: 15, line: {width: 2}},
      hovertext: `break-even at ${(100 * series.crossing).toFixed(1)}%`, hoverinfo: "text"});
  }
  return [...traces, base];
}

function axisOf(axis, downwards) {
  const made = {title: {text: plain(axis.label), standoff: 6}, automargin: true, zeroline: false, showline: true, gridcolor: "#eaeef2"};
  if (axis.names) {
    const step = Math.ceil(axis.names.length / 24), places = [...axis.names.keys()].filter(at => at % step === 0);
    const range = [-0.5, axis.names.length - 0.5];
    return {...made, showgrid: false, tickvals: places, ticktext: places.map(at => plain(axis.names[at])), range: downwards ? range.reverse() : range};
  }
  if (axis.scale === "log") made.type = "log";
  if (axis.scale === "share") made.tickformat = ".1~%";
  if (axis.ticks) Object.assign(made, {tickvals: axis.ticks, ticktext: axis.ticks.map(shown)});
  if (axis.limits) made.range = axis.scale === "log" ? axis.limits.map(Math.log10) : axis.limits;
  return made;
}

function drawPanel(place, chart, panel, hidden) {
  const where = Object.entries(panel.where).map(pair => plain(pair.join("=")));
  const title = where.map((text, at) => text + (at % 3 === 2 ? "<br>" : "  ")).join("");
  const top = 26 + 16 * Math.ceil(where.length / 3);
  Plotly.newPlot(place, panel.series.filter(one => !hidden.has(one.label)).flatMap(one => tracesOf(one, panel)), {
    title: {text: title, font: {size: 12}, y: 1, yanchor: "top", pad: {t: 20}},
    height: top + (panel.y.names ? 90 + 28 * panel.y.names.length : 330), margin: {l: 10, r: 16, t: top, b: 10},
    xaxis: axisOf(panel.x, false), yaxis: axisOf(panel.y, true),
    showlegend: false, barmode: "overlay", hovermode: "closest", hoverlabel: {align: "left"}, font: {family: "system-ui, sans-serif"},
  }, {responsive: true, displaylogo: false, showSendToCloud: false, toImageButtonOptions: {format: "svg", filename: chart.name},
      modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]]});
}

// Returns a function that gives the current page of a list, and says so beside its buttons.
function pager(controls, size, noun, redraw) {
  let first = 0;
  const turn = (textContent, by) => add(controls, "button", {textContent, onclick() { first += by; redraw(false); }});
  const back = turn("Previous", -size), next = turn("Next", size), note = add(controls, "span", {className: "count"});
  return (items, restart) => {
    if (restart) first = 0;
    back.hidden = next.hidden = items.length <= size;
    back.disabled = first === 0;
    next.disabled = first + size >= items.length;
    note.textContent = !items.length ? `no ${noun} match` : back.hidden ? ""
      : `${noun} ${first + 1} to ${Math.min(first + size, items.length)} of ${items.length}`;
    return items.slice(first, first + size);
  };
}

function addSection(id, title, caption) {
  const section = add(document.body, "section", {id});
  add(section, "h2", {textContent: title});
  add(section, "p", {textContent: caption});
  // A link to a fragment would leave MLflow's preview.
  add(document.querySelector("nav"), "a", {textContent: title, onclick: () => section.scrollIntoView()});
  return section;
}

function addChart(chart) {
  const section = addSection(chart.name, chart.title, chart.caption), hidden = new Set(), menus = new Map();
  const controls = add(section, "div", {className: "controls"});
  for (const key of chart.panels.length > PANELS ? new Set(chart.panels.flatMap(panel => Object.keys(panel.where))) : []) {
    const menu = add(add(controls, "label", {textContent: `${key} `}), "select", {onchange: () => draw(true)});
    const values = [...new Set(chart.panels.map(panel => panel.where[key]))].filter(value => value !== undefined);
    for (const value of ["", ...values]) add(menu, "option", {value, textContent: value || "any"});
    menus.set(key, menu);
  }
  const page = pager(controls, PANELS, "panels", draw);
  const legend = add(section, "div", {className: "controls legend"}), grid = add(section, "div", {className: "panels"});

  function draw(restart) {
    const panels = page(chart.panels.filter(panel => [...menus].every(([key, menu]) => !menu.value || panel.where[key] === menu.value)), restart);
    const entries = new Map(panels.flatMap(panel => panel.series).map(series => [series.label, series]));
    const isAside = series => ["guide", "dashed", "crosses"].includes(series.kind);
    legend.replaceChildren();
    for (const series of [...entries.values()].sort((a, b) => isAside(a) - isAside(b))) {
      const button = add(legend, "button", {onclick() { hidden.delete(series.label) || hidden.add(series.label); draw(false); }});
      const sign = series.kind === "guide" ? (series.label === "1×" ? "─" : "┈") : KIND_SIGNS[series.kind] ?? SIGNS[series.colour];
      add(button, "span", {textContent: sign}).style.color = isAside(series) ? GREY : data.colours[series.colour] ?? GREY;
      button.append(series.label);
      button.setAttribute("aria-pressed", !hidden.has(series.label));
    }
    for (const place of grid.children) Plotly.purge(place);
    grid.replaceChildren();
    grid.style.setProperty("--count", panels.length);
    panels.map(() => add(grid, "div")).forEach((place, at) => drawPanel(place, chart, panels[at], hidden));
  }
  draw(true);
}

function addTable(id, title, caption, {columns, rows}) {
  const section = addSection(id, title, caption), controls = add(section, "div", {className: "controls"});
  const filter = add(controls, "input", {type: "search", placeholder: "filter, as in block=16", hidden: rows.length <= 10, oninput: () => draw(true)});
  const page = pager(controls, ROWS, "rows", draw), table = add(add(section, "div", {className: "scroll"}), "table");
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  let sorted = -1, direction = 1;
  columns.forEach((textContent, at) => add(head, "th", {textContent, onclick() {
    direction = sorted === at ? -direction : 1;
    sorted = at;
    const order = (a, b) => typeof a === "number" && typeof b === "number" ? a - b : String(a).localeCompare(String(b), "en", {numeric: true});
    rows.sort((a, b) => (a[at] === null) - (b[at] === null) || direction * order(a[at], b[at]));
    draw(true);
  }}));

  function matches(row, word) {
    if (!word.includes("=")) return row.some(value => shown(value).includes(word));
    return row.some((value, at) => `${columns[at]}=${shown(value)}` === word || shown(value).split(" ").includes(word));
  }

  function draw(restart) {
    const words = filter.value.split(/\s+/).filter(Boolean);
    body.replaceChildren();
    for (const row of page(rows.filter(row => words.every(word => matches(row, word))), restart)) {
      const line = add(body, "tr");
      for (const value of row) add(line, "td", {textContent: shown(value), className: typeof value === "number" ? "number" : ""});
    }
  }
  draw(true);
}

(async () => {
  add(document.head, "script", {textContent: await unpack("plotly")});
  data = JSON.parse(await unpack("data"));
  pointsById = new Map(data.points.rows.map(row => [row[0], row]));
  for (const textContent of data.summary) add(document.body, "p", {textContent});
  add(document.body, "nav");
  for (const chart of data.charts) {
    addChart(chart);
    if (chart.name === "speedup_vs_sparsity" && data.breakEvens.rows.length) {
      addTable("break_even", "Break-even sparsity", "From there on, the kernel is faster than its dense baseline.", data.breakEvens);
    }
    await new Promise(resolve => setTimeout(resolve));
  }
  addTable("points", "Points", "A click on a heading sorts.", data.points);
  document.body.dataset.ready = "true";
})();
