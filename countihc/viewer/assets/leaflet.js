// Leaflet, set up so that a point's latitude and longitude are its y and x in level-0 pixels.

export const L = window.L; // Defined by vendor/leaflet/leaflet.js.
export const PIXEL_CRS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
export const boxToBounds = ([x, y, width, height]) => L.latLngBounds([y, x], [y + height, x + width]);

let leafletDrawPromise;

// Load Leaflet.draw once. Only polygons created after it has loaded are editable.
export function loadLeafletDraw() {
  leafletDrawPromise ??= new Promise((resolve, reject) => {
    const script = createHtml("script", { src: "assets/vendor/leaflet-draw/leaflet.draw.js" });
    document.head.append(Object.assign(script, { onload: resolve, onerror: reject }));
  });
  return leafletDrawPromise;
}

// Return `polygons`, each a list of rings of points, as well-known text.
export function formatWkt(polygons) {
  const formatRing = (points) =>
    `(${[...points, points[0]].map(({ lat, lng }) => `${lng.toFixed(2)} ${lat.toFixed(2)}`)})`;
  return `MULTIPOLYGON (${polygons.map((rings) => `(${rings.map(formatRing)})`)})`;
}
