// The whole state of the page is in the URL fragment, so that reload, Back and links keep the view.
const getRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const formatRoute = (route) => `#${new URLSearchParams(Object.entries(route).filter(([, value]) => value))}`;
const createSlideLink = (slideId) => createHtml("a", { href: formatRoute({ slide: slideId }) }, slideId);

// Apply `changes` to the route. With `replace`, the browser's history gains no entry.
function updateRoute(changes, { replace = false } = {}) {
  location[replace ? "replace" : "assign"](formatRoute({ ...getRoute(), ...changes }));
}
