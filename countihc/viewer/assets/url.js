// The URL fragment, which holds the view state that a link restores.

export const FILTERS = ["search", "status", "marker", "decided"];

export const getHashParams = () => Object.fromEntries(new URLSearchParams(location.hash.replace(/^#\/?\??/, "")));

export function buildUrl(params) {
  const entries = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return `#/?${new URLSearchParams(entries)}`;
}

// Merge `params` into the URL without adding a browser history entry.
export const updateHashParams = (params) => history.replaceState(null, "", buildUrl({ ...getHashParams(), ...params }));

// Return the URL of the view with `params`, keeping the current filters and hidden layers.
export function buildNavigationUrl(params) {
  const currentParams = getHashParams();
  return buildUrl({
    ...Object.fromEntries([...FILTERS, "hide"].map((name) => [name, currentParams[name]])),
    ...params,
  });
}
