// Updates a part of the page in place, so that scrolling, focus and typed text survive.
"use strict";

function patch(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName) {
    shown.replaceWith(fresh);
  } else if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
  } else if (shown.matches(".chart")) {
    shown.dataset.chart = fresh.dataset.chart; // the rest of it is plotly's
  } else {
    patchAttributes(shown, fresh);
    patchChildren(shown, fresh);
  }
}

function patchAttributes(shown, fresh) {
  for (const name of shown.getAttributeNames()) {
    const isTheReaders = name === "open";
    if (!fresh.hasAttribute(name) && !isTheReaders) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
}

function patchChildren(shown, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((child, position) => {
    const present = shown.childNodes[position] ?? null;
    // A node with an id, such as a row, is followed when it moves; others go by position.
    const twin = child.id ? shown.children.namedItem(child.id) : present?.id ? null : present;
    if (!twin || twin !== present) shown.insertBefore(twin ?? child, present);
    if (twin) patch(twin, child);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}
