//! Bounds what an API server can make a client hold. A tenant may control its guest's API server,
//! and one process may serve many guests.

use std::task::{Context, Poll};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode};
use http_body_util::{LengthLimitError, Limited};
use tower::Service;

use crate::text;

/// Several times a full page of the largest objects that we list.
const RESPONSE_BYTES: usize = 32 * 1024 * 1024;
/// By default etcd stores no object over 1.5 MiB.
pub(super) const EVENT_BYTES: u64 = 8 * 1024 * 1024;

/// Cuts off every response at [`RESPONSE_BYTES`], but for a watch, whose reader bounds each event.
pub(super) struct Bounded<S>(pub S);

impl<S, In, Out> Service<Request<In>> for Bounded<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = Response<Limited<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let query = request.uri().query().unwrap_or_default();
        let watch = query.split('&').any(|parameter| parameter == "watch=true");
        let bound = move |response: Response<Out>| {
            let endless = watch && response.status() == StatusCode::OK;
            response
                .map(|body| Limited::new(body, if endless { usize::MAX } else { RESPONSE_BYTES }))
        };
        self.0.call(request).map_ok(bound).boxed()
    }
}

pub(super) fn was_cut_off(error: &kube::Error) -> bool {
    text::causes(error).any(|cause| cause.is::<LengthLimitError>())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use axum::{
        body::{Body, Bytes},
        extract::RawQuery,
    };
    use futures::{StreamExt, stream};
    use serde::de::IgnoredAny;
    use serde_json::json;

    use crate::k8s::{Event, Gap, Watch, client_from};

    fn endless() -> Body {
        Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from(
            vec![b' '; 1 << 20],
        ))))
    }

    fn page(names: &[String], more: &str) -> Body {
        let items: Vec<_> = names
            .iter()
            .map(|name| json!({"metadata": {"name": name}}))
            .collect();
        json!({"metadata": {"continue": more}, "items": items})
            .to_string()
            .into()
    }

    /// Why a watch of at most ten objects gives up on a server that answers each query so.
    async fn complaint(answer: fn(&str) -> Body) -> String {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes =
            axum::Router::new().fallback(async move |RawQuery(query)| answer(&query.unwrap()));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let client = client_from(kube::Config::new(url.parse().unwrap())).unwrap();
        let mut events = Watch::new(client, "v1", "nodes", None)
            .at_most(10)
            .stream::<IgnoredAny>();
        loop {
            if let Some(Event::Partial(Gap::Unreachable(why))) = events.next().await {
                return why;
            }
        }
    }

    #[tokio::test]
    async fn an_api_server_that_never_stops_talking_is_cut_off() {
        assert!(complaint(|_| endless()).await.contains("length limit"));

        let large_pages_then_an_endless_event =
            |query: &str| match query.contains("limit=250") || query.contains("watch") {
                true => endless(),
                false => page(&[], ""),
            };
        assert!(
            complaint(large_pages_then_an_endless_event)
                .await
                .contains("an event")
        );

        let endless_pages = |_: &str| page(&[fastrand::u64(..).to_string()], "more");
        assert!(
            complaint(endless_pages)
                .await
                .contains("more than 10 objects")
        );
        assert!(
            complaint(|_| page(&["x".repeat(9999)], ""))
                .await
                .contains("a name")
        );
    }
}
