//! Makes sure that no form is acted on twice, after a double click, a reload or the Back button.
//!
//! Each rendering of a form has a random field, so two posts with equal fields are the same wish. The
//! second gets the first one's result.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::watch;

use super::action::{Action, Answer};
use super::form::Form;
use crate::management::{Error, RequestContext, Result};

const REMEMBERED_COUNT: usize = 1000;

/// Those of one session.
#[derive(Default)]
pub(crate) struct Submissions(Mutex<Remembered>);

#[derive(Default)]
struct Remembered {
    /// Newest first.
    ids: VecDeque<u64>,
    /// That of the first id. Only one is kept, since it may hold a file or messages.
    latest: Option<watch::Receiver<Option<Arc<Submission>>>>,
}

/// A form that was posted, and its result.
pub(crate) struct Submission {
    pub(crate) id: u64,
    pub(crate) action: &'static Action,
    pub(crate) form: Form,
    pub(crate) result: Result<Answer>,
}

pub(super) enum Claim {
    Latest(Arc<Submission>),
    /// The form was posted before, and another one since.
    Earlier,
}

impl Submission {
    /// For a form that has failed before its action began.
    pub(super) fn refused(action: &'static Action, form: Form, error: Error) -> Self {
        Self {
            id: 0,
            action,
            form,
            result: Err(error),
        }
    }
}

impl Submissions {
    pub(super) async fn perform_once(
        &self,
        action: &'static Action,
        context: &RequestContext,
        form: Form,
    ) -> Claim {
        let Some(mut receiver) = self.start(action, context, form) else {
            return Claim::Earlier;
        };
        let finished = receiver.wait_for(Option::is_some).await;
        finished
            .ok()
            .and_then(|it| it.clone())
            .map_or(Claim::Earlier, Claim::Latest)
    }

    /// The latest submission, if it has this id and has ended.
    pub(super) fn finished(&self, id: u64) -> Option<Arc<Submission>> {
        let latest = self.lock().latest.as_ref()?.borrow().clone();
        latest.filter(|submission| submission.id == id)
    }

    fn start(
        &self,
        action: &'static Action,
        context: &RequestContext,
        mut form: Form,
    ) -> Option<watch::Receiver<Option<Arc<Submission>>>> {
        let id = form.id();
        let mut remembered = self.lock();
        match remembered.ids.iter().position(|&known| known == id) {
            Some(0) => return remembered.latest.clone(),
            Some(_) => return None,
            None => {}
        }
        remembered.ids.truncate(REMEMBERED_COUNT - 1);
        remembered.ids.push_front(id);
        let (sender, receiver) = watch::channel(None);
        let context = context.clone();
        // A second click closes the first one's connection, so the action needs a task of its own.
        tokio::spawn(async move {
            let result = action.perform(&context, &form).await;
            form.remove("password");
            sender.send_replace(Some(Arc::new(Submission {
                id,
                action,
                form,
                result,
            })));
        });
        Some(remembered.latest.insert(receiver).clone())
    }

    fn lock(&self) -> MutexGuard<'_, Remembered> {
        self.0.lock().expect("a panic ends the process")
    }
}
