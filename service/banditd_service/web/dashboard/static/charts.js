// Draws the numbers of charts.py with plotly.js, which is loaded only for a page that has a chart.
// Users' text never reaches plotly, which would read tags and templates in it.
"use strict";

const PLOTLY_URL = document.currentScript.dataset.plotly;
const FIGURES = { share: shareFigure, regret: regretFigure };
const MARGIN = { t: 14, r: 14, b: 44, l: 46 }; // fixed, so that the readout knows where the axes lie
const QUIET_STEPS = { idle: "No decisions", paused: "Paused", concluded: "Concluded" };
const LETTER_WIDTH = 7;

const drawn = new WeakMap();
let plotlyScript;

function drawCharts() {
  for (const element of document.querySelectorAll(".chart")) {
    if (!window.Plotly) return loadPlotly();
    const { kind, chart } = element.dataset;
    const [width, before] = [element.clientWidth, drawn.get(element)];
    if (before?.chart === chart && before.width === width) continue;
    const numbers = JSON.parse(chart);
    drawn.set(element, { chart, width, numbers });
    const { data, layout } = FIGURES[kind](numbers, width - MARGIN.l - MARGIN.r);
    const size = { width, height: element.clientHeight };
    Plotly.react(element, data, { ...layout, ...size }, { staticPlot: true });
  }
  showReadout();
}

function loadPlotly() {
  if (plotlyScript?.isConnected) return;
  plotlyScript = document.createElement("script");
  plotlyScript.src = PLOTLY_URL;
  plotlyScript.onload = drawCharts;
  plotlyScript.onerror = () => plotlyScript.remove(); // the next refresh tries again
  document.head.append(plotlyScript);
}

function shareFigure({ edges_ms, steps, arms, changes }, width) {
  const [first, last] = [edges_ms[0], edges_ms.at(-1)];
  const clock = clockAt(last);
  const x = edges_ms.map(clock);
  const quiet = steps
    .map(({ kind }, at) => ({ kind, from: edges_ms[at], to: edges_ms[at + 1] }))
    .filter(({ kind }) => kind in QUIET_STEPS);
  const shade = ({ kind, from, to }) => ({
    type: "rect",
    ...{ x0: clock(from), x1: clock(to), y0: 0, y1: 1 },
    fillcolor: colour(kind),
    line: { width: 0 },
  });
  const caption = ({ kind, from, to }) => {
    const [text, room] = [QUIET_STEPS[kind], ((to - from) / (last - first)) * width];
    const textangle = room > (text.length + 1) * LETTER_WIDTH ? 0 : -90;
    const visible = room > 2 * LETTER_WIDTH;
    const middle = { x: clock((from + to) / 2), y: 0.5 };
    return { ...middle, text, textangle, visible, bgcolor: colour(kind), borderpad: 0, showarrow: false };
  };
  const mark = ({ time_ms }) => ({
    type: "line",
    ...{ x0: clock(time_ms), x1: clock(time_ms), yref: "paper", y0: 0, y1: 1.05 },
    line: { color: colour("ink"), width: 1, dash: "2px,2px" },
  });
  return {
    data: arms.map((arm) => ({
      x,
      y: [...arm.y, arm.y.at(-1)],
      mode: "lines",
      stackgroup: "arms",
      line: { shape: "hv", width: 0.5, color: "white" },
      fillcolor: `${arm.colour}e6`,
    })),
    layout: {
      ...layout(width, { type: "date", range: [x[0], x.at(-1)] }, { range: [0, 1], tickformat: ".0%" }),
      shapes: [...quiet.map(shade), ...changes.filter(({ time_ms }) => time_ms >= first).map(mark)],
      annotations: quiet.map(caption),
    },
  };
}

function regretFigure({ rounds, bands, bounds }, width) {
  const curve = (line, dash) => ({
    x: rounds,
    y: line.y,
    mode: line.y.filter((y) => y !== null).length > 1 ? "lines" : "markers", // a lone point has no line
    line: { color: line.colour, width: 2, dash },
    cliponaxis: false,
  });
  const shade = (band) => ({
    x: [...rounds, ...[...rounds].reverse()],
    y: [...band.upper, ...[...band.lower].reverse()],
    mode: "none",
    fill: "toself",
    fillcolor: `${band.colour}26`,
  });
  return {
    data: [
      ...bands.map(shade),
      ...bounds.map((line) => curve(line, "dot")),
      ...bands.map((band) => curve(band, "solid")),
    ],
    layout: layout(
      width,
      { title: { text: "Decisions", font: { size: 12 }, standoff: 4 }, range: [0, rounds.at(-1)] },
      { rangemode: "tozero" },
    ),
  };
}

function layout(width, xaxis, yaxis) {
  const axis = { zeroline: false, ticklabelstandoff: 6 };
  return {
    xaxis: { ...axis, showgrid: false, tickangle: 0, nticks: width < 350 ? 4 : 6, ...xaxis },
    yaxis: { ...axis, gridcolor: colour("rule"), nticks: 6, ...yaxis },
    font: { family: getComputedStyle(document.body).fontFamily, color: colour("quiet") },
    margin: { ...MARGIN, autoexpand: false },
    showlegend: false, // the page has its own, which wraps
  };
}

// plotly knows no time zones: it shows the clock time that it is given. One offset serves the whole
// axis, or time would run backwards where summer time ends.
function clockAt(referenceMs) {
  const offsetMs = new Date(referenceMs).getTimezoneOffset() * 60000;
  return (ms) => new Date(ms - offsetMs).toISOString().slice(0, -1);
}

function colour(key) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${key}`).trim();
}

addEventListener("resize", drawCharts);

// The readout shows a chart's figures under the pointer or a finger. plotly's own labels appear only near a
// point, which a wide step does not have, and do not fit a phone.

const READINGS = { share: readShare, regret: readRegret };
const NEAR_PIXELS = 8;
const MOST_CHANGES = 3;

// Made once, so that they stay in the page through its refreshes.
const cursor = element("div", "cursor");
const readout = element("div", "readout");
let pointed; // a chart, and a distance from its left edge

function showReadout() {
  const numbers = pointed && drawn.get(pointed.chart)?.numbers;
  if (!numbers) {
    cursor.remove();
    readout.remove();
    return;
  }
  const { chart, x } = pointed;
  const width = chart.clientWidth - MARGIN.l - MARGIN.r;
  const place = Math.min(Math.max((x - MARGIN.l) / width, 0), 1);
  const { from, to, headings, lines } = READINGS[chart.dataset.kind](numbers, place, width);

  const sides = [MARGIN.t, MARGIN.r + (1 - to) * width, MARGIN.b, MARGIN.l + from * width];
  cursor.style.inset = sides.map((side) => `${side}px`).join(" ");
  readout.className = `readout ${place < 0.5 ? "right" : "left"}`;
  readout.replaceChildren(...headings.map((text) => element("p", "", text)), ...lines.map(readoutLine));
  if (readout.parentNode !== chart) chart.append(cursor, readout);
}

function readShare({ edges_ms, steps, arms, changes }, place, width) {
  const [first, span] = [edges_ms[0], edges_ms.at(-1) - edges_ms[0]];
  const time = first + place * span;
  const at = steps.findLastIndex((_, index) => edges_ms[index] <= time);
  const { kind, start_ms, end_ms, decisions } = steps[at];
  const fields = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  const clock = new Intl.DateTimeFormat(undefined, { ...fields, second: span < 36e5 ? "2-digit" : undefined });
  const near = changes.filter(({ time_ms }) => Math.abs(time_ms - time) <= (span * NEAR_PIXELS) / width);
  const percent = { style: "percent", minimumFractionDigits: 1 };
  return {
    from: (edges_ms[at] - first) / span,
    to: (edges_ms[at + 1] - first) / span,
    headings: [
      end_ms ? clock.formatRange(start_ms, end_ms) : `Since ${clock.format(start_ms)}`,
      QUIET_STEPS[kind] ?? counted(decisions),
      ...near.slice(-MOST_CHANGES).map(({ time_ms, text }) => `${clock.format(time_ms)}: ${text}`),
    ],
    lines: arms
      .filter((arm) => arm.y[at])
      .map((arm) => ({ ...arm, value: arm.y[at].toLocaleString("en", percent) }))
      .reverse(), // as they are stacked
  };
}

function readRegret({ rounds, bands, bounds }, place) {
  const distances = rounds.map((round) => (round ? Math.abs(round / rounds.at(-1) - place) : 2));
  const at = distances.indexOf(Math.min(...distances));
  const amount = (value) =>
    value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
  const ends = ({ lower, upper }) => (lower ? ` (${amount(lower[at])} to ${amount(upper[at])})` : "");
  return {
    from: rounds[at] / rounds.at(-1),
    to: rounds[at] / rounds.at(-1),
    headings: [`After ${counted(rounds[at])}`],
    lines: [...bands, ...bounds]
      .filter((line) => line.y[at] !== null)
      .map((line) => ({ ...line, value: amount(line.y[at]) + ends(line) })),
  };
}

function readoutLine({ name, colour, value }) {
  const [line, swatch] = [element("div"), element("span", "swatch")];
  swatch.style.background = colour;
  line.append(swatch, element("bdi", "", name), element("span", "value", value));
  return line;
}

function counted(decisions) {
  return `${decisions.toLocaleString("en")} decision${decisions === 1 ? "" : "s"}`;
}

function element(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

// A finger leaves its readout in place until the next touch.
function follow(event) {
  const chart = event.target.closest?.(".chart");
  if (!chart && !pointed) return;
  pointed = chart && { chart, x: event.clientX - chart.getBoundingClientRect().left };
  showReadout();
}

document.addEventListener("pointermove", follow);
document.addEventListener("pointerdown", follow);
