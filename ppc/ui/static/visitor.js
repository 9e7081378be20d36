// The secret by which a public server identifies the owner of each run.
//
// Inside the huggingface.co iframe some browsers refuse cookies, so the secret is also kept in
// localStorage and sent as a header. Every browser separates the iframe's storage from that of the
// direct address, so a private link carries the secret from one to the other.
(() => {
  const STORAGE_KEY = "ppc_visitor";
  const LINK_PATTERN = /^#history=(\w{16,100})$/;
  const ADOPT_QUESTION =
    "Use this link's history in this browser? It replaces the current one, and whoever made the link " +
    "can see your runs. Continue only if you made the link yourself.";

  function readStoredSecret() {
    const cookieSecret = document.cookie.match(/ppc_visitor=(\w+)/)?.[1];
    try {
      return localStorage.getItem(STORAGE_KEY) ?? cookieSecret;
    } catch {
      return cookieSecret; // the browser blocks storage
    }
  }

  function storeSecret(secret) {
    const attributes = location.protocol === "https:" ? "SameSite=None; Secure; Partitioned" : "SameSite=Lax";
    document.cookie = `ppc_visitor=${secret}; Max-Age=31536000; Path=/; ${attributes}`;
    try {
      localStorage.setItem(STORAGE_KEY, secret);
    } catch {
      // the secret lasts as long as the page
    }
  }

  let secret = readStoredSecret() ?? crypto.getRandomValues(new Uint32Array(4)).join("x");
  const linkedSecret = location.hash.match(LINK_PATTERN)?.[1];
  if (linkedSecret) {
    history.replaceState(null, "", location.pathname + location.search);
    if (linkedSecret !== secret && confirm(ADOPT_QUESTION)) secret = linkedSecret;
    if (linkedSecret === secret) window.ppcLinkedTab = "history"; // for workspace.js
  }
  storeSecret(secret);
  // A link that differs from the open page only in its fragment does not load the page again.
  addEventListener("hashchange", () => LINK_PATTERN.test(location.hash) && location.reload());

  const originalFetch = window.fetch;
  window.fetch = (resource, options) => {
    const request = new Request(resource, options);
    if (new URL(request.url).origin === location.origin) request.headers.set("X-PPC-Visitor", secret);
    return originalFetch(request);
  };

  for (const eventName of ["pointerover", "focusin", "click"]) {
    document.addEventListener(eventName, ({ target }) => {
      if (target.matches?.("a.history-link")) target.href = `${location.origin}${location.pathname}#history=${secret}`;
    });
  }
})();
